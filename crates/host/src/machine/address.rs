//! Chooses the addresses that the node reports.

use std::{
    cell::LazyCell,
    net::{IpAddr, ToSocketAddrs},
    sync::Arc,
};

use keelet_model::{Failure, api::NodeAddress};

use super::assigned::{Assigned, AssignedAddresses};
use crate::kernel;

#[derive(Clone, Debug, Default)]
pub struct AddressSettings {
    /// `--node-ip`: none, one, or one of each family. `0.0.0.0` and `::` only choose the family.
    pub node_ips: Vec<IpAddr>,
    /// With `--hostname-override` applied.
    pub hostname: String,
    /// `--cloud-provider=external`. The result then stands only until the Node object has addresses.
    pub external_cloud_provider: bool,
}

/// The `InternalIP` addresses, primary first, and then the `Hostname`. This may wait for DNS.
pub async fn node_addresses(
    settings: &AddressSettings,
    assigned: &AssignedAddresses,
) -> Result<Vec<NodeAddress>, Failure> {
    let (settings, assigned) = (settings.clone(), assigned.clone());
    let choose = move || {
        let assigned =
            assigned.list().map_err(|error| Failure::failed(error).context("cannot list the host's addresses"))?;
        let read_routes = || {
            let [v4, v6] = ["/proc/net/route", "/proc/net/ipv6_route"].map(kernel::read).map(Option::unwrap_or_default);
            default_routes(&v4, &v6)
        };
        let look_up = |name: &str| (name, 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip()).collect();
        let ips = Network { assigned, default_routes: LazyCell::new(read_routes) }.choose(&settings, look_up)?;
        let internal = ips.iter().map(|ip| NodeAddress { type_: "InternalIP".into(), address: ip.to_string() });
        Ok(internal.chain([NodeAddress { type_: "Hostname".into(), address: settings.hostname }]).collect())
    };
    crate::blocking(choose).await
}

struct Network {
    assigned: Arc<[Assigned]>,
    /// Each one's interface, and whether it is for IPv6. The tables grow with the pods, and most nodes never need them.
    default_routes: LazyCell<Vec<(String, bool)>>,
}

impl Network {
    fn choose(
        &self,
        settings: &AddressSettings,
        look_up: impl Fn(&str) -> Vec<IpAddr>,
    ) -> Result<Vec<IpAddr>, Failure> {
        let first = settings.node_ips.first();
        if first.is_some_and(|ip| !ip.is_unspecified()) {
            let given = settings.node_ips.iter().filter(|ip| !ip.is_unspecified());
            return given.map(|ip| self.check(*ip).map_err(|why| why.context("failed to validate nodeIP"))).collect();
        }
        if settings.external_cloud_provider && first.is_none() {
            return Ok(Vec::new());
        }
        let v6 = first.is_some_and(IpAddr::is_ipv6);
        let by_name = || {
            let usable = look_up(&settings.hostname).into_iter().filter(|ip| self.check(*ip).is_ok());
            usable.min_by_key(|ip| ip.is_ipv6() != v6)
        };
        let found = settings.hostname.parse().ok().or_else(by_name);
        let found = found.or_else(|| self.routed(v6)).or_else(|| self.routed(!v6));
        found.map(|ip| vec![ip]).ok_or_else(|| {
            let cause = "its name resolves to no address of this host, and no default route leads to one";
            Failure::failed(format!("can't get ip address of node {}: {cause}; set --node-ip", settings.hostname))
        })
    }

    fn check(&self, ip: IpAddr) -> Result<IpAddr, Failure> {
        if !is_global(ip) {
            Err(Failure::failed(format!("{ip} is a loopback, link-local or multicast address")))
        } else if self.assigned.iter().all(|assigned| assigned.ip != ip) {
            Err(Failure::failed(format!("node IP: \"{ip}\" not found in the host's network interfaces")))
        } else {
            Ok(ip)
        }
    }

    /// Where a default route leaves from. A host that routes over link-local addresses keeps its own on loopback.
    fn routed(&self, v6: bool) -> Option<IpAddr> {
        let routes = self.default_routes.iter().filter(|(_, family)| *family == v6);
        routes.flat_map(|(interface, _)| [interface.as_str(), "lo"]).find_map(|interface| {
            let on_it = self.assigned.iter().filter(|assigned| assigned.up && assigned.interface == interface);
            on_it.map(|assigned| assigned.ip).find(|ip| ip.is_ipv6() == v6 && is_global(*ip))
        })
    }
}

fn is_global(ip: IpAddr) -> bool {
    let on_link = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(on_link || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

fn default_routes(v4: &str, v6: &str) -> Vec<(String, bool)> {
    let zero = |hex: &str| hex.bytes().all(|digit| digit == b'0');
    let v4 = v4.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [interface, to, _, _, _, _, _, mask, ..] if zero(to) && zero(mask) => Some((interface.to_owned(), false)),
        _ => None,
    });
    // The kernel's own catch-all, which rejects, has no gateway.
    let v6 = v6.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [to, length, _, _, via, .., name] if zero(to) && zero(length) && !zero(via) => Some((name.to_owned(), true)),
        _ => None,
    });
    v4.chain(v6).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V4_ROUTES: &str = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU\n\
        tun0 00000000 00000000 0001 0 0 0 00000080 0\neth1 00000000 0100000A 0003 0 0 0 00000000 0\n";
    const V6_ROUTES: &str = "0000 00 0000 00 fe80 0400 1 0 3 eth0\n0000 00 0000 00 0000 ffff 1 0 2 lo\n";

    fn ips(text: &str) -> Vec<IpAddr> {
        text.split_terminator(',').map(|ip| ip.parse().unwrap()).collect()
    }

    fn choose(node_ips: &str, hostname: &str, dns: &str, external: bool) -> Result<Vec<IpAddr>, Failure> {
        let assigned = [("lo", "127.0.0.1,fd00::9"), ("eth0", "fe80::1,10.0.0.1"), ("eth1", "10.0.1.1,fd00::1")];
        let assigned = assigned.into_iter().flat_map(|(interface, list)| {
            ips(list).into_iter().map(move |ip| Assigned { interface: interface.into(), up: true, ip })
        });
        let network = Network {
            assigned: assigned.collect(),
            default_routes: LazyCell::new(|| default_routes(V4_ROUTES, V6_ROUTES)),
        };
        let settings =
            AddressSettings { node_ips: ips(node_ips), hostname: hostname.into(), external_cloud_provider: external };
        network.choose(&settings, |_| ips(dns))
    }

    #[test]
    fn the_flag_beats_the_name_which_beats_the_route() {
        for (node_ips, hostname, dns, expected) in [
            ("fd00::1,10.0.0.1", "node", "10.0.1.1", "fd00::1,10.0.0.1"),
            ("", "192.0.2.7", "", "192.0.2.7"),
            ("", "node", "127.0.0.1,192.0.2.7,fd00::1,10.0.0.1", "10.0.0.1"),
            ("::", "node", "10.0.0.1,fd00::1", "fd00::1"),
            ("0.0.0.0", "node", "fd00::1", "fd00::1"),
            ("", "node", "127.0.0.1", "10.0.1.1"),
            ("::", "node", "", "fd00::9"),
        ] {
            assert_eq!(choose(node_ips, hostname, dns, false), Ok(ips(expected)), "{node_ips} {dns}");
        }
        assert_eq!(choose("", "node", "10.0.0.1", true), Ok(Vec::new()));
        assert_eq!(choose("0.0.0.0", "node", "", true), Ok(ips("10.0.1.1")));
    }

    #[test]
    fn a_given_address_must_be_the_hosts_own() {
        for (node_ips, cause) in [("10.0.0.1,fd00::2", "\"fd00::2\" not found"), ("127.0.0.1", "loopback")] {
            assert!(choose(node_ips, "node", "", false).unwrap_err().message.contains(cause));
        }
    }
}
