//! Reads the current context of a kubeconfig. Errors name the file and the field, and never quote a value.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use keelet_net::Url;
use serde_json::{Value, json};

use crate::{
    SetupError,
    credentials::{Material, Plugin, User},
    transport::{
        proxy,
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
    pub(crate) proxy: Option<Url>,
    /// `None` for plain HTTP.
    pub(crate) trust: Option<Trust>,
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

    /// The entry of `clusters`, `users` or `contexts` that a field of `referrer` names.
    fn entry(&self, kind: &str, referrer: &Self, field: &str) -> Result<Self, SetupError> {
        let (name, list) = (referrer.required(field)?, format!("{kind}s"));
        let found = self.list(&list)?.iter().enumerate().rfind(|(_, entry)| entry["name"] == name);
        let (index, entry) =
            found.ok_or_else(|| referrer.error(field, format!("{list} has no entry named {name:?}")))?;
        let entry = self.within(&format!("{list}[{index}]"), entry);
        Ok(entry.child(kind)?.unwrap_or_else(|| entry.within(kind, &Value::Null)))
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
        let context = root.entry("context", &root, "current-context")?;
        let (endpoint, cluster) = endpoint(&root.entry("cluster", &context, "cluster")?)?;
        let user = match context.text("user")? {
            Some(_) => user(&root.entry("user", &context, "user")?, &cluster)?,
            None => User::default(),
        };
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
    let mut entry = cluster.value.as_object().cloned().unwrap_or_default();
    let roots = match authority {
        Some(_) if insecure => {
            return Err(cluster.error("insecure-skip-tls-verify", "cannot be used with a certificate authority"));
        }
        Some(authority) => {
            let pem = authority.read().map_err(SetupError)?;
            entry.remove("certificate-authority");
            entry.insert("certificate-authority-data".into(), BASE64_STANDARD.encode(&pem).into());
            Some(keelet_net::tls::roots(&pem).ok_or_else(|| SetupError(authority.blame("holds no PEM certificate")))?)
        }
        None if insecure || !server.is_https() => None,
        None => Some(
            tls::system_roots()
                .map_err(|cause| cluster.error("certificate-authority", format!("is unset, and {cause}")))?,
        ),
    };
    let (field, name) =
        cluster.text("tls-server-name")?.map_or(("server", server.host()), |name| ("tls-server-name", name));
    let trust =
        server.is_https().then(|| Trust::new(name, roots)).transpose().map_err(|cause| cluster.error(field, cause))?;
    Ok((Endpoint { server, proxy, trust }, entry.into()))
}

fn user(user: &Section<'_>, cluster: &Value) -> Result<User, SetupError> {
    for field in ["auth-provider", "username", "password", "as", "as-uid", "as-groups", "as-user-extra"] {
        if user.value.get(field).is_some_and(|value| !value.is_null() && value != "") {
            return Err(user.error(field, "is not supported: use a client certificate, a token or an exec plugin"));
        }
    }
    let pair = match (user.material("client-certificate")?, user.material("client-key")?) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (Some(_), None) => return Err(user.error("client-key", "is required with a client certificate")),
        (None, _) => None,
    };
    let token = match user.path("tokenFile")? {
        Some(path) => Some(Material::file(user.origin("tokenFile"), path)),
        None => user.text("token")?.map(|token| Material::embedded(user.origin("token"), token.into())),
    };
    let plugin = user.child("exec")?.map(|exec| Plugin::new(&exec, cluster)).transpose()?;
    Ok(User { pair, token, plugin })
}
