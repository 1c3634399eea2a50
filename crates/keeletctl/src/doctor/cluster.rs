//! The node's credentials, and what the API server has for it.

use keelet_api_client::{ApiClient, ApiClientSettings, CredentialKind, Description, describe_credentials, escape};
use keelet_model::{Compact, Failure, Pod, Source, Timestamp, VolumeSpec, api};
use keelet_settings::AgentSettings;
use keelet_stats::Metrics;
use serde::Deserialize;

use super::{Check, Level, Report, read, sources::Wanted, with_timeout};
use crate::units::{between, count};

/// A certificate that nothing renews is worth a warning this many seconds ahead.
const EXPIRY_NOTICE: i64 = 30 * 86_400;

pub(super) struct Api {
    pub(super) client: ApiClient,
    credentials: Description,
}

#[derive(Deserialize)]
struct List {
    items: Option<Vec<api::Pod>>,
}

#[derive(Deserialize)]
struct Object<Spec> {
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSpec {
    volume_name: Option<String>,
}

/// Why the server cannot be asked without changing something.
#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error("the node has no certificate yet")]
    NotBootstrapped,
    #[error("--run-credential-plugin is not given")]
    PluginNotAllowed,
    #[error("the certificate has expired")]
    Expired,
    #[error("that would run a credential plugin which keelet does not need")]
    NeedlessPlugin,
    #[error(transparent)]
    Other(#[from] Failure),
}

/// `None` on a standalone node, and if there is an [`Obstacle`].
pub(super) async fn connect(
    agent: &AgentSettings,
    run_plugin: bool,
    now: Timestamp,
    report: &mut Report,
) -> Option<Api> {
    let settings = agent.api_client(Metrics::default())?;
    let credentials = report.require(Check::Credentials, describe(settings.clone()).await)?;
    let (level, verdict) = check_credentials(&credentials, settings.rotate_certificates, now);
    report.note(Check::Credentials, level, format_args!("{}: {verdict}", settings.kubeconfig.display()));
    let connected = match credentials.kind {
        CredentialKind::Bootstrap => Err(Obstacle::NotBootstrapped),
        CredentialKind::ExecPlugin(_) if !run_plugin => Err(Obstacle::PluginNotAllowed),
        _ if level == Level::Blocker => Err(Obstacle::Expired),
        _ => connect_passively(settings, &credentials).await,
    };
    match connected {
        Ok(client) => Some(Api { client, credentials }),
        Err(why) => {
            report.warn(Check::Api, format_args!("{} was not asked: {why}", credentials.server));
            None
        }
    }
}

async fn describe(settings: ApiClientSettings) -> Result<Description, Failure> {
    read("the kubeconfig", move || describe_credentials(&settings).map_err(Failure::failed)).await
}

/// Without rotation and bootstrapping, a connection neither writes a file nor requests a certificate. It then has only
/// the kubeconfig's own credentials, which may not be those that keelet would use.
async fn connect_passively(settings: ApiClientSettings, of_agent: &Description) -> Result<ApiClient, Obstacle> {
    let settings = ApiClientSettings { bootstrap_kubeconfig: None, rotate_certificates: false, ..settings };
    let own = describe(settings.clone()).await?;
    if matches!(own.kind, CredentialKind::ExecPlugin(_)) && own.kind != of_agent.kind {
        return Err(Obstacle::NeedlessPlugin);
    }
    Ok(ApiClient::connect(settings).map_err(Failure::failed)?)
}

pub(super) fn check_credentials(credentials: &Description, rotates: bool, now: Timestamp) -> (Level, String) {
    match (&credentials.kind, credentials.certificate_expiry) {
        (CredentialKind::Bootstrap, _) => {
            (Level::Warning, "keelet would first request a certificate with the bootstrap kubeconfig".into())
        }
        (_, Some(expiry)) if expiry <= now => {
            (Level::Blocker, format!("the client certificate expired {} ago, at {expiry}", between(expiry, now)))
        }
        (_, Some(expiry)) => {
            let is_near = !rotates && expiry.duration_since(now).as_secs() < EXPIRY_NOTICE;
            let renewal = if rotates { "keelet renews it" } else { "rotateCertificates is off" };
            let text = format!("the client certificate expires in {}, at {expiry}; {renewal}", between(now, expiry));
            (if is_near { Level::Warning } else { Level::Ok }, text)
        }
        (CredentialKind::ExecPlugin(command), None) => (Level::Ok, format!("the exec plugin {}", command.display())),
        (CredentialKind::Anonymous, None) => (Level::Warning, "there are no credentials".into()),
        (_, None) => (Level::Ok, "a bearer token".into()),
    }
}

pub(super) async fn list_pods(api: Option<&Api>, standalone: bool, wanted: &mut Wanted, report: &mut Report) {
    if standalone {
        wanted.synced.insert(Source::Api);
        return report.pass(Check::Api, "there is no --kubeconfig, so keelet would run static pods only");
    }
    let Some(Api { client, credentials }) = api else { return };
    let server = &credentials.server;
    let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", escape(client.node_name()));
    let listed = with_timeout(client.get::<List>(&path)).await;
    let objects = match listed.and_then(|list| list.ok_or_else(|| Failure::failed("it serves no pods"))) {
        Ok(list) => list.items.unwrap_or_default(),
        Err(failure)
            if credentials.certificate_expiry != client.client_certificate_expiry()
                && credentials.kind == CredentialKind::RotatedCertificate =>
        {
            let caveat = "keelet would use the newer certificate in --cert-dir";
            return report.warn(Check::Api, format_args!("{server}: {failure}; but {caveat}"));
        }
        Err(failure) => {
            return report.block(Check::Api, format_args!("cannot list the node's pods at {server}: {failure}"));
        }
    };
    report.pass(Check::Api, format_args!("{server} lists {} on this node", count(objects.len(), "pod")));
    wanted.synced.insert(Source::Api);
    for object in objects {
        let phase = object.status.as_ref().and_then(|status| status.phase.as_deref());
        let finished = matches!(phase, Some("Succeeded" | "Failed"));
        let name = object.metadata.name.clone().unwrap_or_default();
        match Pod::new(object) {
            Ok(pod) if pod.mirror_of().is_some() => {}
            Ok(pod) if finished => {
                wanted.finished.insert(pod.uid().clone());
            }
            Ok(pod) => {
                check_claims(client, &pod, report).await;
                wanted.pods.push(pod);
            }
            Err(error) => report.block(Check::Features, format_args!("keelet cannot run pod {name}: {error}")),
        }
    }
}

async fn check_claims(client: &ApiClient, pod: &Pod, report: &mut Report) {
    for claim in pod.volumes().iter().filter_map(|volume| pod.claim_of(volume)) {
        let subject = format!("{}: claim {claim}", pod.full_name());
        match with_timeout(unsupported_backing(client, pod.namespace(), &claim)).await {
            Ok(None) => {}
            Ok(Some(kind)) => {
                report.block(Check::Features, format_args!("{subject}: keelet cannot mount {kind} volumes"))
            }
            Err(failure) => report.warn(Check::Features, format_args!("{subject} was not checked: {failure}")),
        }
    }
}

async fn unsupported_backing(
    client: &ApiClient,
    namespace: &str,
    claim: &str,
) -> Result<Option<&'static str>, Failure> {
    let path = format!("/api/v1/namespaces/{}/persistentvolumeclaims/{}", escape(namespace), escape(claim));
    let bound = client.get::<Object<ClaimSpec>>(&path).await?.and_then(|claim| claim.spec.volume_name);
    let Some(name) = bound else { return Ok(None) };
    // A PersistentVolume's spec names its kind as a pod's volume does.
    let volume = client.get::<Object<api::Volume>>(&format!("/api/v1/persistentvolumes/{}", escape(&name))).await?;
    Ok(volume.and_then(|volume| keelet_volumes::unsupported_kind(&VolumeSpec::pack(volume.spec))))
}
