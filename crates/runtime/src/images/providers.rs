//! Credential providers: programs that hand out registry logins, and the cache of their answers.

use std::{
    collections::BTreeMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use jiff::SignedDuration;
use keelet_host::fs::OrCannot;
use keelet_model::{
    Failure, Pod, items,
    objects::{Objects, Token},
    pull_access::{LoginSource, ObjectIdentity},
    text::truncate,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, process::Command, sync::Mutex, time::Instant};

use super::{
    credentials::{identity, matches},
    docker_config::{self, Logins},
};
use crate::{CredentialProviderPaths, config::text, files};

const PROVIDER_TIMEOUT: Duration = Duration::from_secs(60);
const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];

pub(crate) struct Providers(Vec<Provider>);

struct Provider {
    program: PathBuf,
    config: Config,
    default_lifetime: Duration,
    /// Locked while the program runs, so that pods which ask together cause one run.
    cache: Mutex<Vec<Cached>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigFile {
    kind: String,
    providers: Vec<Config>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Config {
    name: String,
    api_version: String,
    match_images: Vec<String>,
    default_cache_duration: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    token_attributes: Option<TokenAttributes>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct TokenAttributes {
    service_account_token_audience: String,
    cache_type: CacheType,
    require_service_account: bool,
    required_service_account_annotation_keys: Option<Vec<String>>,
    optional_service_account_annotation_keys: Option<Vec<String>>,
}

#[derive(Deserialize, PartialEq)]
enum CacheType {
    Token,
    ServiceAccount,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    api_version: String,
    kind: String,
    cache_key_type: CacheKeyType,
    cache_duration: Option<String>,
    #[serde(default)]
    auth: Value,
}

/// Which images an answer is good for.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
enum CacheKeyType {
    Image,
    Registry,
    Global,
}

/// On whose behalf a provider is asked. The default is the node.
#[derive(Clone, Default, PartialEq)]
struct Requester {
    account: Option<ObjectIdentity>,
    annotations: BTreeMap<String, String>,
    token: Option<Token>,
}

struct Cached {
    requester: Requester,
    repository: String,
    key_type: CacheKeyType,
    expires: Instant,
    logins: Logins,
}

impl Providers {
    /// Blocks.
    pub(crate) fn load(paths: Option<&CredentialProviderPaths>) -> Result<Self, Failure> {
        let mut providers = Vec::<Provider>::new();
        let Some(CredentialProviderPaths { config, bin_dir }) = paths else { return Ok(Self(providers)) };
        for path in config_files(config)? {
            let at_fault = |failure: Failure| failure.context(path.display());
            for (index, config) in
                parse(&std::fs::read(&path).or_cannot("read", &path)?).map_err(at_fault)?.into_iter().enumerate()
            {
                let provider = if providers.iter().any(|other| other.config.name == config.name) {
                    Err(Failure::failed(format_args!("name: {:?} is used twice", config.name)))
                } else {
                    Provider::new(config, bin_dir)
                };
                providers.push(
                    provider.map_err(|cause| at_fault(Failure::failed(format_args!("providers[{index}].{cause}"))))?,
                );
            }
        }
        if providers.is_empty() {
            return Err(Failure::failed(format_args!("{}: at least one provider is required", config.display())));
        }
        Ok(Self(providers))
    }

    /// A provider that fails is passed over: the image may be public, or another login may do.
    pub(super) async fn logins(&self, objects: &dyn Objects, pod: &Pod, repository: &str) -> Vec<Logins> {
        let mut logins = Vec::new();
        for provider in &self.0 {
            if provider.config.match_images.iter().any(|pattern| matches(pattern, repository)) {
                match provider.logins(objects, pod, repository).await {
                    Ok(found) => logins.push(found),
                    Err(Failure { message: error, .. }) => {
                        tracing::warn!(provider = provider.config.name, repository, error, "no registry credentials");
                    }
                }
            }
        }
        logins
    }
}

impl Provider {
    fn new(config: Config, bin_dir: &Path) -> Result<Self, Failure> {
        if matches!(&*config.name, "" | "." | "..") || config.name.contains(['/', ' ']) {
            return Err(Failure::failed(format_args!("name: {:?} is not a plain file name", config.name)));
        }
        let version = config.api_version.strip_prefix("credentialprovider.kubelet.k8s.io/");
        if !version.is_some_and(|version| VERSIONS.contains(&version)) {
            return Err(Failure::failed(format_args!(
                "apiVersion: {:?} is not credentialprovider.kubelet.k8s.io/v1",
                config.api_version
            )));
        }
        if config.match_images.is_empty() {
            return Err(Failure::failed("matchImages: at least one is required"));
        }
        let default_lifetime = duration(&config.default_cache_duration).ok_or_else(|| {
            Failure::failed(format_args!("defaultCacheDuration: {:?} is not a duration", config.default_cache_duration))
        })?;
        let program = bin_dir.join(&config.name);
        if !program.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0) {
            return Err(Failure::failed(format_args!("name: {} is not an executable file", program.display())));
        }
        Ok(Self { program, config, default_lifetime, cache: Mutex::default() })
    }

    async fn logins(&self, objects: &dyn Objects, pod: &Pod, repository: &str) -> Result<Logins, Failure> {
        let Some(mut requester) = self.requester(objects, pod).await? else { return Ok(Logins::new()) };
        let mut request =
            json!({"apiVersion": self.config.api_version, "kind": "CredentialProviderRequest", "image": repository});
        if let (Some(token), Some(fields)) = (&requester.token, request.as_object_mut()) {
            fields.insert("serviceAccountToken".into(), json!(*token.value));
            fields.insert("serviceAccountAnnotations".into(), json!(requester.annotations));
        }
        if self.config.token_attributes.as_ref().is_some_and(|it| it.cache_type == CacheType::ServiceAccount) {
            requester.token = None;
        }

        let mut cache = self.cache.lock().await;
        cache.retain(|cached| cached.expires > Instant::now());
        let usable = cache.iter().filter(|cached| cached.requester == requester && cached.covers(repository));
        if let Some(cached) = usable.min_by_key(|cached| cached.key_type) {
            return Ok(cached.logins.clone());
        }
        let response = tokio::time::timeout(PROVIDER_TIMEOUT, self.run(format!("{request}\n"))).await;
        let response = response.map_err(|_| Failure::failed("it did not answer within a minute"))??;
        let lifetime = response.cache_duration.map_or(Some(self.default_lifetime), |text| duration(&text));
        let mut logins = docker_config::logins(&response.auth).map_err(Failure::failed)?;
        for login in logins.values_mut() {
            login.source = requester.account.clone().map_or(LoginSource::Node, LoginSource::ServiceAccount);
        }
        if let Some(expires) = lifetime.filter(|it| !it.is_zero()).and_then(|it| Instant::now().checked_add(it)) {
            let (repository, key_type) = (repository.to_owned(), response.cache_key_type);
            cache.push(Cached { requester, repository, key_type, expires, logins: logins.clone() });
        }
        Ok(logins)
    }

    /// `None` where the provider serves only service accounts, and the pod has none.
    async fn requester(&self, objects: &dyn Objects, pod: &Pod) -> Result<Option<Requester>, Failure> {
        let Some(attributes) = &self.config.token_attributes else { return Ok(Some(Requester::default())) };
        let name = text(&pod.spec().service_account_name);
        if name.is_empty() {
            return Ok((!attributes.require_service_account).then(Requester::default));
        }
        let account = objects.service_account(pod).await?;
        let account = account.ok_or_else(|| Failure::failed(format_args!("serviceaccount {name:?} not found")))?;
        let required = items(&attributes.required_service_account_annotation_keys);
        let mut annotations = account.metadata.annotations.clone().unwrap_or_default();
        annotations.retain(|key, _| {
            required.contains(key) || items(&attributes.optional_service_account_annotation_keys).contains(key)
        });
        if let Some(key) = required.iter().find(|key| !annotations.contains_key(*key)) {
            return Err(Failure::failed(format_args!("serviceaccount {name:?} lacks the annotation {key:?}")));
        }
        let token = objects.token(pod, std::slice::from_ref(&attributes.service_account_token_audience), None).await?;
        Ok(Some(Requester { account: Some(identity(&account.metadata)), annotations, token: Some(token) }))
    }

    async fn run(&self, request: String) -> Result<Response, Failure> {
        let mut child = Command::new(&self.program)
            .args(self.config.args.iter().flatten())
            .envs(self.config.env.iter().flatten().map(|variable| (&variable.name, text(&variable.value))))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(Failure::failed)?;
        if let Some(mut stdin) = child.stdin.take() {
            // A provider need not read its request.
            let _ = stdin.write_all(request.as_bytes()).await;
        }
        let output = child.wait_with_output().await.map_err(Failure::failed)?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(Failure::failed(format_args!("{}: {}", output.status, truncate(complaint.trim(), 1024))));
        }
        let document = docker_config::parse_json(&output.stdout).map_err(Failure::failed)?;
        // serde's own message can quote a secret, so only the field is named.
        let response: Response = serde_path_to_error::deserialize(document)
            .map_err(|error| Failure::failed(format_args!("its answer is malformed at {}", error.path())))?;
        if response.kind != "CredentialProviderResponse" || response.api_version != self.config.api_version {
            let version = &self.config.api_version;
            return Err(Failure::failed(format_args!("its answer is not a CredentialProviderResponse of {version}")));
        }
        Ok(response)
    }
}

impl Cached {
    fn covers(&self, repository: &str) -> bool {
        match self.key_type {
            CacheKeyType::Image => self.repository == repository,
            CacheKeyType::Registry => self.repository.split('/').next() == repository.split('/').next(),
            CacheKeyType::Global => true,
        }
    }
}

fn config_files(path: &Path) -> Result<Vec<PathBuf>, Failure> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut paths = files::entries(path)?;
    paths.retain(|path| {
        path.is_file() && path.extension().is_some_and(|it| it == "json" || it == "yaml" || it == "yml")
    });
    paths.sort();
    Ok(paths)
}

fn parse(yaml: &[u8]) -> Result<Vec<Config>, Failure> {
    let document = keelet_yaml::parse(yaml).map_err(Failure::failed)?;
    let file: ConfigFile = serde_path_to_error::deserialize(document).map_err(Failure::failed)?;
    if file.kind != "CredentialProviderConfig" {
        return Err(Failure::failed(format_args!("kind: {:?} is not CredentialProviderConfig", file.kind)));
    }
    Ok(file.providers)
}

/// Go's durations, such as `1h30m` and `0.5s`, are among the forms that jiff reads.
fn duration(text: &str) -> Option<Duration> {
    if text == "0" { Some(Duration::ZERO) } else { text.parse::<SignedDuration>().ok()?.try_into().ok() }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::testing::{FakeObjects, pod};

    const VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";

    fn load(directory: &Path, name: &str, more: &str) -> Result<Providers, Failure> {
        let answer = json!({"apiVersion": VERSION, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
                            "auth": {"*.lab": {"username": "u", "password": "p"}}});
        let script = format!("cat >>{}/calls; echo '{answer}'", directory.display());
        let yaml = format!(
            "kind: CredentialProviderConfig\nproviders:\n- name: {name}\n  apiVersion: {VERSION}\n  \
             matchImages: ['*.lab']\n  defaultCacheDuration: 1h0m0s\n  args: {}\n  {more}",
            json!(["-c", script])
        );
        fs::write(directory.join("providers.yaml"), yaml).unwrap();
        Providers::load(Some(&CredentialProviderPaths { config: directory.into(), bin_dir: "/bin".into() }))
    }

    #[tokio::test]
    async fn answers_are_cached_by_registry_and_carry_the_pods_token() {
        let directory = tempfile::tempdir().unwrap();
        let attributes =
            "tokenAttributes: {serviceAccountTokenAudience: a, cacheType: Token, requireServiceAccount: true}";
        let providers = load(directory.path(), "sh", attributes).unwrap();
        let pod = pod(json!({"serviceAccountName": "default"}));
        for (repository, answers) in [("a.lab/x", 1), ("a.lab/y", 1), ("b.lab/x", 1), ("other.test/x", 0)] {
            assert_eq!(providers.logins(&FakeObjects, &pod, repository).await.len(), answers);
        }
        let calls = fs::read_to_string(directory.path().join("calls")).unwrap();
        assert_eq!((calls.lines().count(), calls.matches("token-for-a").count()), (2, 2));
    }

    #[test]
    fn a_bad_config_names_its_file_and_field() {
        let directory = tempfile::tempdir().unwrap();
        let error = |name, more| load(directory.path(), name, more).err().unwrap().message;
        assert!(
            error("absent", "").ends_with("providers.yaml: providers[0].name: /bin/absent is not an executable file")
        );
        assert!(error("sh", "typo: 1").contains("providers[0].typo"));
    }
}
