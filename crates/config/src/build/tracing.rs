//! `tracing`: where spans go, and how many.

use crate::{
    Error,
    config::{Collector, Tracing},
    gates,
    values::Values,
};

const ENDPOINT: &str = "tracing.endpoint";
const RATE: &str = "tracing.samplingRatePerMillion";
const DEFAULT_HOST: &str = "localhost";
const DEFAULT_PORT: u16 = 4317;

pub(super) fn tracing(values: &Values) -> Result<Option<Tracing>, Error> {
    let (endpoint, per_million) = (values.text(ENDPOINT), values.count(RATE));
    gates::allow(values, per_million > 0, RATE, "KubeletTracing")?;
    if per_million == 0 {
        if !endpoint.is_empty() {
            values.warn(ENDPOINT, format_args!("no traces are exported, since {RATE} is 0."));
        }
        return Ok(None);
    }
    let collector = collector(endpoint).ok_or_else(|| {
        values.error(ENDPOINT, format_args!("{endpoint:?} is not HOST:PORT, dns:///HOST:PORT or unix:///PATH"))
    })?;
    Ok(Some(Tracing { collector, per_million }))
}

/// Reads one of gRPC's names for a target.
fn collector(endpoint: &str) -> Option<Collector> {
    let socket = |scheme| endpoint.strip_prefix(scheme).map(|rest: &str| rest.strip_prefix("//").unwrap_or(rest));
    if let Some(name) = socket("unix-abstract:") {
        return Some(Collector::Unix(format!("\0{name}").into()));
    }
    if let Some(path) = socket("unix:") {
        return path.starts_with('/').then(|| Collector::Unix(path.into()));
    }
    let address = endpoint.strip_prefix("dns:").map_or(endpoint, |rest| rest.trim_start_matches('/'));
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port.parse().ok()?),
        _ => (address, DEFAULT_PORT),
    };
    let host = if host.is_empty() { DEFAULT_HOST } else { host.trim_matches(['[', ']']) };
    let is_host = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c));
    is_host.then(|| Collector::Tcp { host: host.into(), port })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn each_form_of_target_is_read() {
        let tcp = |host: &str, port| Some(Collector::Tcp { host: host.into(), port });
        for (endpoint, expected) in [
            ("", tcp("localhost", 4317)),
            (":9", tcp("localhost", 9)),
            ("dns:///otel.example:4000", tcp("otel.example", 4000)),
            ("[::1]", tcp("::1", 4317)),
            ("unix:///run/otel.sock", Some(Collector::Unix("/run/otel.sock".into()))),
            ("unix-abstract:otel", Some(Collector::Unix("\0otel".into()))),
            ("http://otel:4317", None),
            ("otel:grpc", None),
        ] {
            assert_eq!(collector(endpoint), expected, "{endpoint}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_host_and_its_port_are_kept_and_nothing_panics(host in "[a-c]{1,8}", port: u16, junk in "\\PC*") {
            collector(&junk);
            prop_assert_eq!(collector(&format!("{host}:{port}")), Some(Collector::Tcp { host, port }));
        }
    }
}
