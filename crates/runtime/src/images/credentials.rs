//! Registry logins: Docker's config formats, and which entries apply to an image.

use std::{collections::BTreeMap, env, fs, io::ErrorKind, path::Path, path::PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use keelet_model::{Failure, Pod, api, items};
use serde::{Deserialize, de::DeserializeOwned};

use super::reference::host_and_port;
use crate::{Runtime, config::text, cri::AuthConfig};

/// Logins by registry pattern. It has no `Debug`.
pub(super) type Logins = BTreeMap<String, Login>;

#[derive(Clone, Deserialize)]
pub(super) struct Login {
    username: Option<String>,
    password: Option<String>,
    /// `username:password` in base64. It wins over the other two.
    auth: Option<String>,
}

#[derive(Deserialize)]
struct DockerConfig {
    auths: Option<Logins>,
}

impl Runtime {
    /// In the order to try them: the pod's secrets, the node's Docker config, then credential providers.
    pub(super) async fn credentials(&self, pod: &Pod, repository: &str) -> Result<Vec<AuthConfig>, Failure> {
        let sources = [
            self.pull_secrets(pod).await,
            self.blocking(|shared| Ok(node_logins(&shared.settings.root_dir).into_iter().collect())).await?,
            self.0.providers.logins(&*self.0.objects, pod, repository).await,
        ];
        let mut credentials = Vec::new();
        for credential in sources.iter().flat_map(|source| matching(source, repository)) {
            if !credentials.contains(&credential) {
                credentials.push(credential);
            }
        }
        Ok(credentials)
    }

    async fn pull_secrets(&self, pod: &Pod) -> Vec<Logins> {
        let (mut logins, mut unusable) = (Vec::new(), Vec::new());
        for name in items(&pod.spec().image_pull_secrets).iter().map(|it| &it.name).filter(|name| !name.is_empty()) {
            match self.0.objects.secret(pod, name).await.ok().flatten().map(|secret| secret_logins(&secret.0)) {
                Some(Ok(found)) => logins.push(found),
                Some(Err(cause)) => unusable.push(format!("{name}: {cause}")),
                None => unusable.push(name.clone()),
            }
        }
        if !unusable.is_empty() {
            let message = format!(
                "Unable to retrieve some image pull secrets ({}); attempting to pull the image may not succeed.",
                unusable.join(", ")
            );
            self.warn(pod, "FailedToRetrieveImagePullSecret", message);
        }
        logins
    }
}

fn secret_logins(secret: &api::Secret) -> Result<Logins, String> {
    let data = |key: &str| secret.data.as_ref().and_then(|data| data.get(key)).map_or(&[][..], |value| &value.0);
    match text(&secret.type_) {
        "kubernetes.io/dockerconfigjson" => modern_logins(data(".dockerconfigjson")),
        "kubernetes.io/dockercfg" => decode(data(".dockercfg")),
        other => Err(format!("its type is {other:?}, not kubernetes.io/dockerconfigjson")),
    }
}

fn modern_logins(json: &[u8]) -> Result<Logins, String> {
    Ok(decode::<DockerConfig>(json)?.auths.unwrap_or_default())
}

/// serde's own message can quote a secret, so only the position is kept.
pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json)
        .map_err(|error| format!("unexpected content at line {}, column {}", error.line(), error.column()))
}

/// The first usable file among the places where the kubelet looks. Blocks.
fn node_logins(root_dir: &Path) -> Option<Logins> {
    let home = env::var_os("HOME").map_or_else(|| PathBuf::from("/"), PathBuf::from);
    let modern = [root_dir, "".as_ref(), &home.join(".docker"), "/.docker".as_ref()].map(|it| it.join("config.json"));
    let legacy = [root_dir, "".as_ref(), &home, "/".as_ref()].map(|directory| directory.join(".dockercfg"));
    let read = |path: &PathBuf, parse: fn(&[u8]) -> Result<Logins, String>| {
        let logins = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            json => json.map_err(|error| error.to_string()).and_then(|json| parse(&json)),
        };
        logins.inspect_err(|error| tracing::warn!(?path, error, "cannot use a Docker config")).ok()
    };
    modern.iter().find_map(|path| read(path, modern_logins)).or_else(|| legacy.iter().find_map(|it| read(it, decode)))
}

/// The most specific first.
fn matching(sources: &[Logins], repository: &str) -> Vec<AuthConfig> {
    let mut entries: Vec<_> = sources.iter().flatten().map(|(key, login)| (pattern(key), login)).collect();
    entries.sort_by(|(a, _), (b, _)| b.cmp(a));
    let by = |applies: &dyn Fn(&str) -> bool| -> Vec<_> {
        entries.iter().filter(|(pattern, _)| applies(pattern)).filter_map(|(_, login)| login.credential()).collect()
    };
    let found = by(&|pattern| matches(pattern, repository));
    if found.is_empty() && repository.starts_with("docker.io/") { by(&|it| it == "index.docker.io") } else { found }
}

/// A key without its scheme and the registry API's version: `https://index.docker.io/v1/` is `index.docker.io`.
fn pattern(key: &str) -> String {
    let key = key.strip_prefix("https://").or(key.strip_prefix("http://")).unwrap_or(key);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    match path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path) {
        "" => host.to_owned(),
        path => format!("{host}/{path}"),
    }
}

/// The same port, a host that matches label by label, and a path that is a prefix.
pub(super) fn matches(pattern: &str, repository: &str) -> bool {
    let [(wanted, prefix), (registry, path)] = [pattern, repository].map(|it| it.split_once('/').unwrap_or((it, "")));
    let [(globs, wanted_port), (host, port)] = [wanted, registry].map(host_and_port);
    wanted_port == port
        && path.starts_with(prefix)
        && globs.split('.').count() == host.split('.').count()
        && globs.split('.').zip(host.split('.')).all(|(glob, label)| glob_matches(glob, label))
}

fn glob_matches(glob: &str, label: &str) -> bool {
    let Some((first, rest)) = glob.split_once('*') else { return glob == label };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label.strip_prefix(first).and_then(|label| label.strip_suffix(last));
    between.and_then(|it| middle.split('*').try_fold(it, |left, part| Some(left.split_once(part)?.1))).is_some()
}

impl Login {
    fn credential(&self) -> Option<AuthConfig> {
        if text(&self.auth).is_empty() {
            return Some(AuthConfig { username: text(&self.username).into(), password: text(&self.password).into() });
        }
        let encoded = text(&self.auth).replace(['\r', '\n', '='], "");
        let pair = String::from_utf8(STANDARD_NO_PAD.decode(encoded.trim()).ok()?).ok()?;
        pair.split_once(':').map(|(user, password)| AuthConfig { username: user.into(), password: password.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_by_label_port_and_path() {
        for (pattern, repository, expected) in [
            ("*.lab/private", "r.lab/private/a", true),
            ("app*-*x.k8s.*", "app1-2x.k8s.io/a", true),
            ("*.lab", "a.b.lab/a", false),
            ("r.lab", "r.lab:5000/a", false),
            ("r.lab", "r.lab.example/a", false),
            ("r.lab/team", "r.lab/other", false),
            ("[fd00::1]:5000", "[fd00::1]:5000/a", true),
        ] {
            assert_eq!(matches(pattern, repository), expected, "{pattern} {repository}");
        }
    }

    #[test]
    fn the_most_specific_login_is_first_and_docker_hub_has_an_alias() {
        let json = br#"{"auths": {"https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "r.lab": {"username": "wide"}, "http://r.lab/v2/team": {"username": "narrow"}}}"#;
        let logins = [modern_logins(json).unwrap()];
        let found = |name| matching(&logins, name).into_iter().map(|it| it.username + &it.password).collect::<Vec<_>>();
        assert_eq!(found("r.lab/team/a"), ["narrow", "wide"]);
        assert_eq!(found("docker.io/library/a"), ["huba:b"]);
        assert!(found("other.lab/a").is_empty());
        assert!(!modern_logins(br#"{"auths": "hunter2"}"#).err().unwrap().contains("hunter2"));
    }
}
