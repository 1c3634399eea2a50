//! Probes and hooks that send an HTTP GET.

use std::time::Duration;

use http::header;
use keelet_model::{Failure, api, items, probe::ProbeResult};
use keelet_net::{
    Url,
    fetch::{self, Error, Get},
    tcp::Dialer,
};
use tokio::time::Instant;

use crate::{OUTPUT_LIMIT, ProbeTarget, excerpt, tls, unless_exhausted};

pub(crate) async fn probe(
    dialer: Dialer<'_>,
    user_agent: &str,
    action: &api::HTTPGetAction,
    target: ProbeTarget<'_>,
    timeout: Duration,
) -> Result<ProbeResult, Failure> {
    let url = url(action, target)?;
    let mut get = match request(dialer, url, action, user_agent) {
        Ok(get) => Get { deadline: Some(Instant::now() + timeout), ..get },
        Err(failure) => return Ok(ProbeResult::Failed(failure.message)),
    };
    let reply = match get.send().await {
        Ok(reply) => reply,
        Err(error) => return Ok(ProbeResult::Failed(explain(&get, error)?)),
    };
    // As for the kubelet, an answer that breaks off counts neither way.
    let body = reply.body.map_err(Failure::failed)?;
    Ok(match reply.status.as_u16() {
        200..300 => ProbeResult::Passed,
        300..400 => ProbeResult::Warning(format!("Probe terminated redirects, Response body: {}", excerpt(&body))),
        code => ProbeResult::Failed(format!("HTTP probe failed with statuscode: {code}")),
    })
}

/// Any answer will do, whatever its status.
pub(crate) async fn hook(
    dialer: Dialer<'_>,
    user_agent: &str,
    action: &api::HTTPGetAction,
    target: ProbeTarget<'_>,
) -> Result<(), Failure> {
    let mut get = request(dialer, url(action, target)?, action, user_agent)?;
    let mut outcome = get.send().await;
    if let Err(Error::NotTls) = outcome {
        // Hooks once ignored their scheme, and pods still rely on that.
        tracing::warn!(container = target.container.name, "an HTTPS lifecycle hook got a plain answer: using HTTP");
        get.url = Url::new(false, &get.url.address(), get.url.resource()).map_err(Failure::failed)?;
        get.headers.remove(header::AUTHORIZATION);
        outcome = get.send().await;
    }
    match outcome {
        Ok(_) => Ok(()),
        Err(error) => Err(Failure::failed(explain(&get, error)?)),
    }
}

fn url(action: &api::HTTPGetAction, target: ProbeTarget<'_>) -> Result<Url, Failure> {
    let https = action.scheme.as_deref().is_some_and(|scheme| scheme.eq_ignore_ascii_case("https"));
    let address = target.address(action.host.as_deref(), &action.port)?;
    Url::new(https, &address, action.path.as_deref().unwrap_or_default()).map_err(Failure::failed)
}

fn request<'a>(
    dialer: Dialer<'a>,
    url: Url,
    action: &api::HTTPGetAction,
    user_agent: &str,
) -> Result<Get<'a>, Failure> {
    let given = items(&action.http_headers).iter().map(|header| (header.name.as_str(), header.value.as_str()));
    let defaults = [("user-agent", user_agent), ("accept", "*/*")];
    let missing =
        defaults.into_iter().filter(|(name, _)| !given.clone().any(|(own, _)| own.eq_ignore_ascii_case(name)));
    let mut headers = fetch::headers(missing.chain(given.clone()))?;
    // An empty value asks to leave a default header out.
    for (name, _) in defaults {
        if headers.get(name).is_some_and(|value| value.is_empty()) {
            headers.remove(name);
        }
    }
    Ok(Get { dialer, url, headers, tls: &tls::unverified, leave_host: false, body_limit: OUTPUT_LIMIT, deadline: None })
}

/// The message for an error that the application is to blame for.
fn explain(get: &Get<'_>, error: Error) -> Result<String, Failure> {
    let error = match error {
        Error::Dial(error) => Error::Dial(unless_exhausted(error)?),
        other => other,
    };
    Ok(format!("Get \"{}\": {error}", get.url))
}
