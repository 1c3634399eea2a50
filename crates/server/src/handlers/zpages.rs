//! `/statusz` and `/flagz`: text for people, or an object for a caller who asks for its kind by name.

use http::{StatusCode, header};
use jiff::Timestamp;
use keelet_model::VERSION;
use serde_json::{Value, json};

use super::Call;
use crate::{
    api::Api,
    reply::{self, JSON, Refusal, Reply, TEXT},
    routes,
};

const GROUP: &str = "config.k8s.io";
const VERSIONS: [&str; 2] = ["v1alpha1", "v1beta1"];
const YAML: &str = "application/yaml";
const WARNING: &str = "Warning: This endpoint is not meant to be machine parseable, has no formatting compatibility \
                       guarantees and is for debugging purposes only.";

#[derive(Debug, PartialEq, Eq)]
enum Format {
    Text,
    /// JSON, which is YAML too.
    Object {
        media_type: &'static str,
        version: &'static str,
    },
}

pub(super) fn statusz(api: &Api, call: &Call) -> Result<Reply, Refusal> {
    let (started, kubelet) = (api.started_at, api.settings.version);
    let up = Timestamp::now().duration_since(started).as_secs().max(0);
    let (binary, release) = (format!("{}.{}", kubelet.release, kubelet.patch), kubelet.release.to_string());
    let paths = routes::top_level_paths(&api.settings);
    let text = format!(
        "Started: {}\nUp: {} hr {:02} min {:02} sec\nkeelet version: {VERSION}\nBinary version: {binary}\n\
         Emulation version: {release}\nPaths: {}\n",
        started.strftime("%a %b %e %H:%M:%S UTC %Y"),
        up / 3600,
        up / 60 % 60,
        up % 60,
        paths.join(" "),
    );
    let object = json!({
        "startTime": format!("{started:.0}"), "uptimeSeconds": up, "goVersion": "",
        "binaryVersion": binary, "emulationVersion": release, "paths": paths,
    });
    page(call, "Statusz", &text, object)
}

pub(super) fn flagz(api: &Api, call: &Call) -> Result<Reply, Refusal> {
    let flags = api.settings.flagz.as_ref().ok_or_else(Refusal::no_such_page)?;
    let lines: Vec<_> = flags.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    page(call, "Flagz", &lines.concat(), json!({"flags": flags}))
}

fn page(call: &Call, kind: &str, text: &str, mut object: Value) -> Result<Reply, Refusal> {
    let accept = call.request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    match negotiate(accept.unwrap_or_default(), kind) {
        Some(Format::Text) => Ok(reply::whole(TEXT, format!("\nkubelet {}\n{WARNING}\n\n{text}", kind.to_lowercase()))),
        Some(Format::Object { media_type, version }) => {
            object["kind"] = kind.into();
            object["apiVersion"] = format!("{GROUP}/{version}").into();
            object["metadata"] = json!({"name": "kubelet"});
            Ok(reply::whole(media_type, object.to_string()))
        }
        None => Err(Refusal::new(
            StatusCode::NOT_ACCEPTABLE,
            format!("accept text/plain, or {JSON};g={GROUP};v=v1beta1;as={kind}\n"),
        )),
    }
}

/// The first format in an `Accept` header that the page has.
fn negotiate(accept: &str, kind: &str) -> Option<Format> {
    accept.split(',').find_map(|clause| {
        let mut parts = clause.split(';').map(str::trim);
        let wanted = parts.next()?;
        if matches!(wanted, "" | "*/*" | "text/*" | "text/plain") {
            return Some(Format::Text);
        }
        let has = |name, value| parts.clone().any(|part| part.split_once('=') == Some((name, value)));
        let media_type = [JSON, YAML].into_iter().find(|known| *known == wanted)?;
        let version = VERSIONS.into_iter().find(|version| has("v", *version))?;
        (has("g", GROUP) && has("as", kind)).then_some(Format::Object { media_type, version })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_must_be_asked_for_by_group_version_and_kind() {
        let object = Format::Object { media_type: JSON, version: "v1beta1" };
        for (accept, format) in [
            ("", Some(Format::Text)),
            ("application/json, */*", Some(Format::Text)),
            ("application/json; v=v1beta1;g=config.k8s.io;as=Flagz, text/plain", Some(object)),
            ("application/json", None),
            ("application/json;v=v1beta1;g=config.k8s.io;as=Statusz", None),
            ("application/json;v=v2;g=config.k8s.io;as=Flagz", None),
        ] {
            assert_eq!(negotiate(accept, "Flagz"), format, "{accept}");
        }
    }
}
