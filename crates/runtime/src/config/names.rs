//! A pod's host name, and its `/etc/hosts`.

use std::{fmt::Write, net::IpAddr};

use keelet_model::{Failure, Pod, items, text::truncate};

use super::text;
use crate::RuntimeSettings;

const LONGEST_LABEL: usize = 63;
const LONGEST_KERNEL_NAME: usize = 64;
const STANDARD_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

/// The short name, and the fully qualified one if the pod has a subdomain.
fn host_names<'a>(settings: &RuntimeSettings, pod: &'a Pod) -> (&'a str, Option<String>) {
    let spec = pod.spec();
    let name = match (text(&spec.hostname_override), text(&spec.hostname)) {
        ("", "") => pod.name(),
        ("", hostname) => hostname,
        (overridden, _) => return (overridden, None),
    };
    let name = truncate(name, LONGEST_LABEL).trim_end_matches(['-', '.']);
    let subdomain = Some(text(&spec.subdomain)).filter(|subdomain| !subdomain.is_empty());
    (name, subdomain.map(|subdomain| format!("{name}.{subdomain}.{}.svc.{}", pod.namespace(), settings.cluster_domain)))
}

pub(super) fn kernel_hostname(settings: &RuntimeSettings, pod: &Pod) -> Result<String, Failure> {
    let (short, full) = host_names(settings, pod);
    let (Some(full), Some(true)) = (full, pod.spec().set_hostname_as_fqdn) else { return Ok(short.to_owned()) };
    if full.len() > LONGEST_KERNEL_NAME {
        return Err(Failure::failed(format_args!(
            "failed to construct FQDN from pod hostname and cluster domain, FQDN {full} is too long \
             ({LONGEST_KERNEL_NAME} characters is the max, {} characters requested)",
            full.len()
        )));
    }
    Ok(full)
}

/// The lines of the pod's hosts file. On the node's network, they follow those of the node's file.
pub(crate) fn hosts(settings: &RuntimeSettings, pod: &Pod, ips: &[IpAddr]) -> String {
    let mut lines = String::new();
    if !pod.host_network() {
        lines.push_str(STANDARD_HOSTS);
        let (short, full) = host_names(settings, pod);
        let names = full.map_or_else(|| short.to_owned(), |full| format!("{full}\t{short}"));
        for ip in ips {
            let _ = writeln!(lines, "{ip}\t{names}");
        }
    }
    let aliases = items(&pod.spec().host_aliases);
    if !aliases.is_empty() {
        lines.push_str("\n# Entries added by HostAliases.\n");
    }
    for alias in aliases {
        let _ = writeln!(lines, "{}\t{}", alias.ip, items(&alias.hostnames).join("\t"));
    }
    lines
}
