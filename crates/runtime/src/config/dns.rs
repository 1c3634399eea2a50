//! A pod's resolver settings.

use std::net::IpAddr;

use keelet_model::{Pod, items};

use super::{Warning, text};
use crate::{RuntimeSettings, cri::DnsConfig};

const MOST_SERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;
const LONGEST_DOMAIN: usize = 253;
const LONGEST_SEARCH_LINE: usize = 2048;

pub(super) fn config(settings: &RuntimeSettings, pod: &Pod, resolv_conf: &str) -> (DnsConfig, Vec<Warning>) {
    let mut warnings = Vec::new();
    let policy = text(&pod.spec().dns_policy);
    let wants_cluster = policy == "ClusterFirstWithHostNet" || (policy != "Default" && !pod.host_network());
    let mut dns = if policy == "None" {
        DnsConfig::default()
    } else if wants_cluster && !settings.cluster_dns.is_empty() {
        in_cluster(settings, pod, parse(resolv_conf).searches)
    } else {
        if wants_cluster {
            let message = format!(
                "pod: \"{}_{}({})\". kubelet does not have ClusterDNS IP configured and cannot create Pod using \
                 \"ClusterFirst\" policy. Falling back to \"Default\" policy.",
                pod.name(),
                pod.namespace(),
                pod.uid()
            );
            warnings.push(("MissingClusterDNS", message));
        }
        if settings.resolv_conf.is_some() { parse(resolv_conf) } else { on_loopback(&settings.node_ips) }
    };
    if let Some(own) = &pod.spec().dns_config {
        dns.servers.extend_from_slice(items(&own.nameservers));
        dns.searches.extend_from_slice(items(&own.searches));
        for option in items(&own.options) {
            let separator = if text(&option.value).is_empty() { "" } else { ":" };
            set_option(&mut dns.options, [text(&option.name), separator, text(&option.value)].concat());
        }
    }
    fit_limits(&mut dns, &mut warnings);
    (dns, warnings)
}

fn in_cluster(settings: &RuntimeSettings, pod: &Pod, node_searches: Vec<String>) -> DnsConfig {
    let mut searches = match settings.cluster_domain.as_str() {
        "" => Vec::new(),
        domain => vec![format!("{}.svc.{domain}", pod.namespace()), format!("svc.{domain}"), domain.to_owned()],
    };
    searches.extend(node_searches);
    let servers = settings.cluster_dns.iter().map(IpAddr::to_string).collect();
    DnsConfig { servers, searches, options: vec!["ndots:5".into()] }
}

/// An empty config would make the runtime copy the node's file, which an empty `resolvConf` is meant to prevent.
fn on_loopback(node_ips: &[IpAddr]) -> DnsConfig {
    let mut servers: Vec<_> = node_ips.iter().map(|ip| if ip.is_ipv6() { "::1" } else { "127.0.0.1" }.into()).collect();
    if servers.is_empty() {
        servers.push("127.0.0.1".into());
    }
    DnsConfig { servers, searches: vec![".".into()], options: Vec::new() }
}

fn parse(resolv_conf: &str) -> DnsConfig {
    let mut dns = DnsConfig::default();
    for mut words in resolv_conf.lines().map(str::split_whitespace) {
        match words.next() {
            Some("nameserver") => dns.servers.extend(words.next().map(String::from)),
            Some("search") => {
                let domains = words.map(|domain| domain.trim_end_matches('.')).filter(|domain| !domain.is_empty());
                dns.searches = domains.map(String::from).collect();
            }
            Some("options") => {
                for option in words {
                    set_option(&mut dns.options, option.to_owned());
                }
            }
            _ => {}
        }
    }
    dns
}

fn set_option(options: &mut Vec<String>, option: String) {
    options.retain(|earlier| earlier.split(':').next() != option.split(':').next());
    options.push(option);
}

fn fit_limits(dns: &mut DnsConfig, warnings: &mut Vec<Warning>) {
    for list in [&mut dns.servers, &mut dns.searches] {
        let mut seen = std::collections::BTreeSet::new();
        list.retain(|entry| seen.insert(entry.clone()));
    }
    let mut warn = |what: &str, kept: &[String]| {
        warnings.push(("DNSConfigForming", format!("{what} line is: {}", kept.join(" "))));
    };
    if dns.servers.len() > MOST_SERVERS {
        dns.servers.truncate(MOST_SERVERS);
        warn(
            "Nameserver limits were exceeded, some nameservers have been omitted, the applied nameserver",
            &dns.servers,
        );
    }
    let wanted = dns.searches.len();
    dns.searches.truncate(MOST_SEARCHES);
    dns.searches.retain(|domain| domain.len() <= LONGEST_DOMAIN);
    while dns.searches.join(" ").len() > LONGEST_SEARCH_LINE {
        dns.searches.pop();
    }
    if dns.searches.len() < wanted {
        warn(
            "Search Line limits were exceeded, some search paths have been omitted, the applied search",
            &dns.searches,
        );
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{pod, seeded};

    const NODE: &str = "# note\nnameserver 192.0.2.1\nsearch old\nsearch node.lab. .\noptions ndots:1 rotate ndots:2\n";

    fn lines(settings: &RuntimeSettings, spec: Value) -> (String, Vec<&'static str>) {
        let (dns, warnings) = config(settings, &pod(spec), NODE);
        let lines = [dns.servers, dns.searches, dns.options].map(|list| list.join(" ")).join("|");
        (lines, warnings.into_iter().map(|(reason, _)| reason).collect())
    }

    #[test]
    fn each_policy_has_its_own_base() {
        let cluster_dns = vec!["fd00::a".parse().unwrap()];
        let settings = RuntimeSettings { cluster_dns, cluster_domain: "c.local".into(), ..RuntimeSettings::default() };
        let node = "192.0.2.1|node.lab|rotate ndots:2";
        let cluster = "fd00::a|ns.svc.c.local svc.c.local c.local node.lab|ndots:5";
        for (spec, expected) in [
            (json!({}), cluster),
            (json!({"dnsPolicy": "Default"}), node),
            (json!({"hostNetwork": true}), node),
            (json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}), cluster),
            (json!({"dnsPolicy": "None", "dnsConfig": {"options": [{"name": "edns0"}]}}), "||edns0"),
        ] {
            assert_eq!(lines(&settings, spec), (expected.into(), vec![]));
        }
        assert_eq!(lines(&RuntimeSettings::default(), json!({})), (node.into(), vec!["MissingClusterDNS"]));
        let bare = RuntimeSettings { resolv_conf: None, node_ips: vec!["fd00::1".parse().unwrap()], ..settings };
        assert_eq!(lines(&bare, json!({"dnsPolicy": "Default"})).0, "::1|.|");
    }

    #[test]
    fn own_config_is_merged_and_cut_to_the_limits() {
        let own =
            json!({"nameservers": ["192.0.2.1", "::2", "::3", "::4"], "options": [{"name": "ndots", "value": "3"}]});
        assert_eq!(
            lines(&RuntimeSettings::default(), json!({"dnsPolicy": "Default", "dnsConfig": own})),
            ("192.0.2.1 ::2 ::3|node.lab|rotate ndots:3".into(), vec!["DNSConfigForming"])
        );
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn any_file_fits_the_limits(file in "((nameserver|search|options|#)( [a-z.:é]{0,260}){0,40}\n){0,6}") {
            let (dns, _) = config(&RuntimeSettings::default(), &pod(json!({})), &file);
            prop_assert!(dns.servers.len() <= 3 && dns.searches.len() <= 32 && dns.searches.join(" ").len() <= 2048);
        }
    }
}
