//! Registry logins: where they come from, and which of them apply to an image.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use futures::future::join_all;
use keelet_model::{
    Failure, Pod, api,
    launch::{FoundLogins, RegistryLogin},
    meta,
    objects::Objects,
    pull_access::{LoginSource, ObjectIdentity, PullSecret},
};

use serde_json::json;

use super::{
    docker_config::{self, ConfigError, Logins},
    reference::{Reference, host_and_port},
    sha256,
};
use crate::{Runtime, config::text};

impl Runtime {
    /// The logins for `image`, in the order to try them: the pod's secrets, the node's Docker config, then credential
    /// providers. A source that cannot be used is warned of and passed over, since the image may be public.
    pub async fn find_logins(&self, objects: &dyn Objects, pod: &Pod, image: &str) -> Result<FoundLogins, Failure> {
        let Reference { repository, .. } = Reference::parse(image)?;
        let (from_secrets, unusable_secrets) = self.pull_secrets(objects, pod).await;
        let sources = [
            from_secrets,
            self.docker_config().await.into_iter().collect(),
            self.0.providers.logins(objects, pod, &repository).await,
        ];
        let mut logins = Vec::new();
        for mut login in sources.iter().flat_map(|source| matching(source, &repository)) {
            // Pods whose Secrets hold the same login can then share a pull.
            if !self.0.settings.record_pulls {
                login.source = LoginSource::Node;
            }
            if !logins.contains(&login) {
                logins.push(login);
            }
        }
        Ok(FoundLogins { logins, unusable_secrets })
    }

    /// Their logins, and the names of those that cannot be used.
    async fn pull_secrets(&self, objects: &dyn Objects, pod: &Pod) -> (Vec<Logins>, Vec<String>) {
        let names: Vec<_> = keelet_model::references::pull_secrets(pod).collect();
        let reads: Vec<_> = names.iter().map(|name| objects.secret(pod, name)).collect();
        let (mut logins, mut unusable) = (Vec::new(), Vec::new());
        for (name, secret) in names.iter().zip(join_all(reads).await) {
            match secret.ok().flatten().map(|secret| secret_logins(&secret.0)) {
                Some(Ok(found)) => logins.push(found),
                Some(Err(cause)) => unusable.push(format!("{name}: {cause}")),
                None => unusable.push((*name).to_owned()),
            }
        }
        if !unusable.is_empty() {
            let message = format!(
                "Unable to retrieve some image pull secrets ({}); attempting to pull the image may not succeed.",
                unusable.join(", ")
            );
            self.warn(pod, "FailedToRetrieveImagePullSecret", message);
        }
        (logins, unusable)
    }

    async fn docker_config(&self) -> Option<Logins> {
        let read =
            self.on_disk_for_node("the node's Docker config", |settings| Ok(node_logins(settings.root_dir.path())));
        read.await.inspect_err(|failure| tracing::warn!(error = failure.message, "cannot use a Docker config")).ok()?
    }
}

fn secret_logins(secret: &api::Secret) -> Result<Logins, ConfigError> {
    let data = |key: &str| secret.data.as_ref().and_then(|data| data.get(key)).map_or(&[][..], |value| &value.0);
    let mut logins = match text(&secret.type_) {
        "kubernetes.io/dockerconfigjson" => docker_config::parse(data(".dockerconfigjson")),
        "kubernetes.io/dockercfg" => docker_config::parse_legacy(data(".dockercfg")),
        other => Err(ConfigError::Field {
            field: format!("its type, {other:?},"),
            expected: "kubernetes.io/dockerconfigjson",
        }),
    }?;
    for login in logins.values_mut() {
        login.source =
            LoginSource::Secret(PullSecret { secret: identity(&secret.metadata), credential_hash: hash(login) });
    }
    Ok(logins)
}

pub(super) fn identity(object: &meta::ObjectMeta) -> ObjectIdentity {
    let [uid, namespace, name] = [&object.uid, &object.namespace, &object.name].map(|field| text(field).to_owned());
    ObjectIdentity { uid, namespace, name }
}

/// The kubelet's hash of a login, which is that of its JSON as Go writes it.
fn hash(login: &RegistryLogin) -> String {
    let fields = [("username", &login.username), ("password", &login.password), ("email", &login.email)];
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let mut json = given.map(|(key, value)| format!("\"{key}\":{}", json!(value))).collect::<Vec<_>>().join(",");
    for escaped in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
        json = json.replace(escaped, &format!("\\u{:04x}", u32::from(escaped)));
    }
    sha256(&format!("{{{json}}}"))
}

/// The first usable file among the places where the kubelet looks. Blocks.
fn node_logins(root_dir: &Path) -> Option<Logins> {
    let home = env::var_os("HOME").map_or_else(|| PathBuf::from("/"), PathBuf::from);
    let modern = [root_dir, "".as_ref(), &home.join(".docker"), "/.docker".as_ref()].map(|it| it.join("config.json"));
    let legacy = [root_dir, "".as_ref(), &home, "/".as_ref()].map(|directory| directory.join(".dockercfg"));
    let read = |path: &PathBuf, parse: fn(&[u8]) -> Result<Logins, ConfigError>| {
        let logins = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            json => json.map_err(Failure::failed).and_then(|json| parse(&json).map_err(Failure::failed)),
        };
        logins.inspect_err(|error| tracing::warn!(?path, %error, "cannot use a Docker config")).ok()
    };
    let found = modern.iter().find_map(|path| read(path, docker_config::parse));
    found.or_else(|| legacy.iter().find_map(|path| read(path, docker_config::parse_legacy)))
}

/// The most specific first.
fn matching(sources: &[Logins], repository: &str) -> Vec<RegistryLogin> {
    let mut entries: Vec<_> = sources.iter().flatten().map(|(key, login)| (pattern(key), login)).collect();
    entries.sort_by(|(a, _), (b, _)| b.cmp(a));
    let by = |applies: &dyn Fn(&str) -> bool| -> Vec<_> {
        entries.iter().filter(|(pattern, _)| applies(pattern)).map(|(_, login)| RegistryLogin::clone(login)).collect()
    };
    let found = by(&|pattern| matches(pattern, repository));
    if found.is_empty() && repository.starts_with("docker.io/") { by(&|it| it == "index.docker.io") } else { found }
}

/// The host and path of a key, which is a URL, without the registry API's version: `https://index.docker.io/v1/` is
/// `index.docker.io`.
fn pattern(key: &str) -> String {
    let key = key.strip_prefix("https://").or(key.strip_prefix("http://")).unwrap_or(key);
    let key = key.split(['?', '#']).next().unwrap_or(key);
    let (authority, path) = key.split_once('/').unwrap_or((key, ""));
    let host = authority.rsplit('@').next().unwrap_or(authority);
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
    fn a_login_is_hashed_as_go_writes_it() {
        let login = RegistryLogin { username: "u".into(), password: "a&\"b".into(), ..Default::default() };
        assert_eq!(hash(&login), sha256(r#"{"username":"u","password":"a\u0026\"b"}"#));
    }

    #[test]
    fn the_most_specific_login_is_first_and_docker_hub_has_an_alias() {
        let json = br#"{"auths": {"https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "me@r.lab/?x": {"username": "wide"}, "http://r.lab/v2/team": {"username": "narrow"}}}"#;
        let logins = [docker_config::parse(json).unwrap()];
        let found = |name| matching(&logins, name).into_iter().map(|it| it.username + &it.password).collect::<Vec<_>>();
        assert_eq!(found("r.lab/team/a"), ["narrow", "wide"]);
        assert_eq!(found("docker.io/library/a"), ["huba:b"]);
        assert!(found("other.lab/a").is_empty());
    }
}
