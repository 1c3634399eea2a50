//! Reads the current context of a kubeconfig. Errors name the file and the field, and never quote a value.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue};
use keelet_net::{Url, authorities::Authorities};
use rustls::client::danger::ServerCertVerifier;
use serde_json::{Value, json};

use crate::{
    SetupError,
    client::escape,
    credentials::{Material, Plugin, User},
    transport::{
        proxy::{self, Proxy},
        tls::{self, Trust},
    },
};

pub(crate) struct Kubeconfig {
    pub(crate) endpoint: Endpoint,
    pub(crate) user: User,
    /// The cluster's entry, with its authority's certificates embedded.
    cluster: Value,
}

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) server: Url,
    pub(crate) proxy: Option<Proxy>,
    /// `None` for plain HTTP.
    pub(crate) trust: Option<Trust>,
    /// The headers for `as`, `as-groups` and the like.
    pub(crate) impersonation: HeaderMap,
}

impl Endpoint {
    /// What the server's URL puts in front of every path.
    pub(crate) fn prefix(&self) -> &str {
        self.server.uri().path().trim_end_matches('/')
    }
}

/// A map in the file, which knows where it is.
pub(crate) struct Section<'a> {
    value: &'a Value,
    /// The fields that lead here, each followed by a dot.
    place: String,
    file: &'a Path,
}

impl<'a> Section<'a> {
    /// The file and the field, as a message begins.
    pub(crate) fn origin(&self, field: &str) -> String {
        format!("kubeconfig {}: {}{field}", self.file.display(), self.place)
    }

    pub(crate) fn error(&self, field: &str, cause: impl std::fmt::Display) -> SetupError {
        SetupError(format!("{}: {cause}", self.origin(field)))
    }

    fn typed<T>(&self, field: &str, kind: &str, read: fn(&'a Value) -> Option<T>) -> Result<Option<T>, SetupError> {
        let value = self.value.get(field).filter(|value| !value.is_null());
        value.map(|value| read(value).ok_or_else(|| self.error(field, format!("must be {kind}")))).transpose()
    }

    pub(crate) fn text(&self, field: &str) -> Result<Option<&'a str>, SetupError> {
        Ok(self.typed(field, "a string", Value::as_str)?.filter(|text| !text.is_empty()))
    }

    pub(crate) fn required(&self, field: &str) -> Result<&'a str, SetupError> {
        self.text(field)?.ok_or_else(|| self.error(field, "is required"))
    }

    pub(crate) fn flag(&self, field: &str) -> Result<bool, SetupError> {
        Ok(self.typed(field, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub(crate) fn list(&self, field: &str) -> Result<&'a [Value], SetupError> {
        Ok(self.typed(field, "a list", Value::as_array)?.map_or(&[], Vec::as_slice))
    }

    /// A relative path starts at the kubeconfig's directory.
    pub(crate) fn path(&self, field: &str) -> Result<Option<PathBuf>, SetupError> {
        Ok(self.text(field)?.map(|path| self.file.parent().unwrap_or(self.file).join(path)))
    }

    pub(crate) fn within(&self, field: &str, value: &'a Value) -> Self {
        Self { value, place: format!("{}{field}.", self.place), file: self.file }
    }

    fn child(&self, field: &str) -> Result<Option<Self>, SetupError> {
        let map = self.typed(field, "a map", |value| value.is_object().then_some(value))?;
        Ok(map.map(|value| self.within(field, value)))
    }

    /// The entry of `clusters`, `users` or `contexts` that has this name. As in Go, an absent name is the empty one.
    fn entry(&self, kind: &str, name: &str) -> Result<Option<Self>, SetupError> {
        let list = format!("{kind}s");
        let mut entries = self.list(&list)?.iter().enumerate();
        let Some((index, entry)) = entries.rfind(|(_, entry)| entry["name"].as_str().unwrap_or_default() == name)
        else {
            return Ok(None);
        };
        let entry = self.within(&format!("{list}[{index}]"), entry);
        Ok(Some(entry.child(kind)?.unwrap_or_else(|| entry.within(kind, &Value::Null))))
    }

    /// The entry that a field of `referrer` names, which must exist.
    fn referred_entry(&self, kind: &str, referrer: &Self, field: &str) -> Result<Self, SetupError> {
        let name = referrer.text(field)?.unwrap_or_default();
        self.entry(kind, name)?.ok_or_else(|| match name {
            "" => referrer.error(field, "is required"),
            name => referrer.error(field, format!("{kind}s has no entry named {name:?}")),
        })
    }

    /// PEM that is embedded as `<field>-data`, or else in the file that `field` names.
    fn material(&self, field: &str) -> Result<Option<Material>, SetupError> {
        let embedded = format!("{field}-data");
        let Some(data) = self.text(&embedded)? else {
            return Ok(self.path(field)?.map(|path| Material::file(self.origin(field), path)));
        };
        let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
        let bytes = bytes.map_err(|_| self.error(&embedded, "is not base64"))?;
        Ok(Some(Material::embedded(self.origin(&embedded), bytes)))
    }
}

impl Kubeconfig {
    /// The user's own files are not read yet.
    pub(crate) fn load(file: &Path) -> Result<Self, SetupError> {
        let fail = |cause: &dyn std::fmt::Display| SetupError(format!("kubeconfig {}: {cause}", file.display()));
        let bytes = fs::read(file).map_err(|error| fail(&error))?;
        let document = keelet_yaml::parse(&bytes).map_err(|error| fail(&error))?;
        let root = Section { value: &document, place: String::new(), file };
        let context = root.referred_entry("context", &root, "current-context")?;
        let (mut endpoint, cluster) = endpoint(&root.referred_entry("cluster", &context, "cluster")?)?;
        let name = context.text("user")?.unwrap_or_default();
        let Some(entry) = root.entry("user", name)? else {
            // The kubelet starts all the same, and the certificate directory may hold what the node needs.
            if !name.is_empty() {
                tracing::warn!("{}", context.error("user", format!("users has no entry named {name:?}")));
            }
            return Ok(Self { endpoint, user: User::default(), cluster });
        };
        endpoint.impersonation = impersonation(&entry)?;
        let user = user(&entry, &cluster)?;
        Ok(Self { endpoint, user, cluster })
    }

    /// A kubeconfig for the same cluster, whose user's certificate and key are in one file.
    pub(crate) fn with_identity(&self, pem: &Path) -> String {
        let pem = std::path::absolute(pem).unwrap_or_else(|_| pem.into());
        let pem = pem.to_string_lossy();
        let context = json!({"cluster": "default-cluster", "namespace": "default", "user": "default-auth"});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "default-context",
            "clusters": [{"name": "default-cluster", "cluster": self.cluster}],
            "contexts": [{"name": "default-context", "context": context}],
            "users": [{"name": "default-auth", "user": {"client-certificate": pem, "client-key": pem}}],
        });
        format!("{config:#}\n")
    }
}

fn endpoint(cluster: &Section<'_>) -> Result<(Endpoint, Value), SetupError> {
    let (authority, insecure) = (cluster.material("certificate-authority")?, cluster.flag("insecure-skip-tls-verify")?);
    let default_scheme = if authority.is_some() || insecure { "https" } else { "http" };
    let server = Url::with_default_scheme(cluster.required("server")?, default_scheme);
    let server = server.map_err(|cause| cluster.error("server", cause))?;
    let proxy = match cluster.text("proxy-url")? {
        Some(url) => Some(Url::with_default_scheme(url, "http").map_err(|cause| cluster.error("proxy-url", cause))?),
        None => proxy::from_environment(&server)?,
    };
    let proxy = proxy.map(Proxy::new).transpose().map_err(|cause| cluster.error("proxy-url", cause))?;
    let mut entry = cluster.value.as_object().cloned().unwrap_or_default();
    let verifier: Arc<dyn ServerCertVerifier> = match authority {
        Some(_) if insecure => {
            return Err(cluster.error("insecure-skip-tls-verify", "cannot be used with a certificate authority"));
        }
        Some(authority) => {
            let pem = authority.read().map_err(SetupError)?;
            entry.remove("certificate-authority");
            entry.insert("certificate-authority-data".into(), BASE64_STANDARD.encode(&pem).into());
            Arc::new(Authorities::from_pem_lossy(&pem).map_err(|cause| SetupError(authority.blame(cause)))?)
        }
        None if insecure || !server.is_https() => keelet_net::tls::any_server(),
        None => tls::system_verifier()
            .map_err(|cause| cluster.error("certificate-authority", format!("is unset, and {cause}")))?,
    };
    let (field, name) =
        cluster.text("tls-server-name")?.map_or(("server", server.host()), |name| ("tls-server-name", name));
    let trust = server.is_https().then(|| Trust::new(name, verifier));
    let trust = trust.transpose().map_err(|cause| cluster.error(field, cause))?;
    Ok((Endpoint { server, proxy, trust, impersonation: HeaderMap::new() }, entry.into()))
}

fn impersonation(user: &Section<'_>) -> Result<HeaderMap, SetupError> {
    let mut headers = HeaderMap::new();
    let mut add = |field: &str, header: &str, value: Option<&str>| {
        let name = HeaderName::try_from(format!("impersonate-{header}")).ok();
        let value = value.and_then(|value| HeaderValue::from_str(value).ok());
        let added = name.zip(value).and_then(|(name, value)| headers.try_append(name, value).ok());
        added.map(drop).ok_or_else(|| user.error(field, "must be text that fits in an HTTP header"))
    };
    for (field, header) in [("as", "user"), ("as-uid", "uid")] {
        if let Some(value) = user.text(field)? {
            add(field, header, Some(value))?;
        }
    }
    for group in user.list("as-groups")? {
        add("as-groups", "group", group.as_str())?;
    }
    if let Some(extra) = user.child("as-user-extra")? {
        for key in extra.value.as_object().into_iter().flat_map(|map| map.keys()) {
            for value in extra.list(key)? {
                add("as-user-extra", &format!("extra-{}", escape(key)), value.as_str())?;
            }
        }
    }
    if !headers.is_empty() && user.text("as")?.is_none() {
        return Err(user.error("as", "is required with as-uid, as-groups or as-user-extra"));
    }
    Ok(headers)
}

fn user(user: &Section<'_>, cluster: &Value) -> Result<User, SetupError> {
    if let Some(provider) = user.child("auth-provider")?
        && provider.text("name")?.is_some()
    {
        return Err(
            user.error("auth-provider", "is not supported: use a client certificate, a token or an exec plugin")
        );
    }
    let pair = match (user.material("client-certificate")?, user.material("client-key")?) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (Some(_), None) => return Err(user.error("client-key", "is required with a client certificate")),
        (None, _) => None,
    };
    let embedded = user.text("token")?.map(|token| Material::embedded(user.origin("token"), token.into()));
    let token = match user.path("tokenFile")? {
        Some(path) if embedded.is_none() || path.exists() => Some(Material::file(user.origin("tokenFile"), path)),
        _ => embedded,
    };
    let password = user.text("password")?.unwrap_or_default();
    let login = user.text("username")?.map(|name| BASE64_STANDARD.encode(format!("{name}:{password}")));
    if login.is_some() && token.is_some() {
        return Err(user.error("username", "cannot be used with a token"));
    }
    let login = login.map(|login| Material::embedded(user.origin("username"), login.into()));
    let plugin = user.child("exec")?.map(|exec| Plugin::new(&exec, cluster)).transpose()?;
    Ok(User { pair, token, login, plugin })
}
