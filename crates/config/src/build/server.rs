//! The node's API: its ports, TLS, and who may call it.

use std::net::SocketAddr;

use super::{both, nonzero};
use crate::{Authorization, Error, Server, Tls, gates, values::Values};

const SUITES: &str = "tlsCipherSuites";
/// Go's names without `TLS_`. The suites of TLS 1.3 may be named, but are always on.
const TLS_1_3: &str = "AES_128_GCM_SHA256 AES_256_GCM_SHA384 CHACHA20_POLY1305_SHA256";
const OFFERED: &str = "ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 ECDHE_ECDSA_WITH_AES_256_GCM_SHA384 \
    ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256 ECDHE_RSA_WITH_AES_128_GCM_SHA256 ECDHE_RSA_WITH_AES_256_GCM_SHA384 \
    ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256";
const WEAK: &str = "ECDHE_ECDSA_WITH_AES_128_CBC_SHA ECDHE_ECDSA_WITH_AES_128_CBC_SHA256 \
    ECDHE_ECDSA_WITH_AES_256_CBC_SHA ECDHE_ECDSA_WITH_RC4_128_SHA ECDHE_RSA_WITH_3DES_EDE_CBC_SHA \
    ECDHE_RSA_WITH_AES_128_CBC_SHA ECDHE_RSA_WITH_AES_128_CBC_SHA256 ECDHE_RSA_WITH_AES_256_CBC_SHA \
    ECDHE_RSA_WITH_RC4_128_SHA RSA_WITH_3DES_EDE_CBC_SHA RSA_WITH_AES_128_CBC_SHA RSA_WITH_AES_128_CBC_SHA256 \
    RSA_WITH_AES_128_GCM_SHA256 RSA_WITH_AES_256_CBC_SHA RSA_WITH_AES_256_GCM_SHA384 RSA_WITH_RC4_128_SHA";

pub(super) fn server(values: &Values) -> Result<Server, Error> {
    let listener =
        |address, port| Some(SocketAddr::new(values.ip(address), values.count(port))).filter(|at| at.port() != 0);
    let tls = tls(values)?;
    let (tokens, webhook) =
        (values.is_on("authentication.webhook.enabled"), values.text("authorization.mode") == "Webhook");
    let https = if values.is_on("enableServer") { listener("address", "port") } else { None };
    if https.is_some() && values.path("kubeconfig").is_none() {
        values.require(!tokens, "authentication.webhook.enabled", "must be false without --kubeconfig")?;
        values.require(!webhook, "authorization.mode", "must be AlwaysAllow without --kubeconfig")?;
    }
    let system_log_query = values.is_on("enableSystemLogQuery");
    gates::allow(values, system_log_query, "enableSystemLogQuery", "NodeLogQuery")?;
    let by_webhook = Authorization::Webhook {
        allowed_ttl: values.duration("authorization.webhook.cacheAuthorizedTTL"),
        denied_ttl: values.duration("authorization.webhook.cacheUnauthorizedTTL"),
    };
    Ok(Server {
        https,
        read_only: listener("address", "readOnlyPort"),
        healthz: listener("healthzBindAddress", "healthzPort"),
        tls,
        anonymous: values.is_on("authentication.anonymous.enabled"),
        client_ca_file: values.path("authentication.x509.clientCAFile"),
        token_cache: tokens.then(|| values.duration("authentication.webhook.cacheTTL")),
        authorization: if webhook { by_webhook } else { Authorization::AlwaysAllow },
        debugging_handlers: values.is_on("enableDebuggingHandlers"),
        system_log_handler: values.is_on("enableSystemLogHandler"),
        system_log_query,
        debug_flags_handler: values.is_on("enableDebugFlagsHandler"),
        stream_idle_timeout: nonzero(values.duration("streamingConnectionIdleTimeout")),
        volume_stats_period: nonzero(values.duration("volumeStatsAggPeriod")),
    })
}

fn tls(values: &Values) -> Result<Tls, Error> {
    let (bootstrap, version) = (values.is_on("serverTLSBootstrap"), values.text("tlsMinVersion"));
    gates::allow(values, bootstrap, "serverTLSBootstrap", "RotateKubeletServerCertificate")?;
    if matches!(version, "VersionTLS10" | "VersionTLS11") {
        values.warn("tlsMinVersion", "is taken as VersionTLS12. Nothing older is offered.");
    }
    let (mut cipher_suites, mut weak) = (Vec::new(), Vec::new());
    for given in values.list(SUITES) {
        let name = if given.ends_with("POLY1305") { format!("{given}_SHA256") } else { given.to_owned() };
        let is_in = |list: &str| list.split(' ').any(|each| name.strip_prefix("TLS_") == Some(each));
        if is_in(OFFERED) {
            cipher_suites.push(name);
        } else if is_in(WEAK) {
            weak.push(given);
        } else {
            values.require(is_in(TLS_1_3), SUITES, format!("{given:?} is not a cipher suite"))?;
        }
    }
    if !weak.is_empty() {
        values.warn(SUITES, format!("these are never offered: {}.", weak.join(", ")));
    }
    // An empty list would mean every suite, which is more than was allowed.
    let none_left = cipher_suites.is_empty() && !values.items(SUITES).is_empty();
    Ok(Tls {
        files: both(values, "tlsCertFile", "tlsPrivateKeyFile")?,
        bootstrap,
        only_1_3: version == "VersionTLS13" || none_left,
        cipher_suites,
    })
}
