//! A container's environment variables, and `$(VAR)` references to them.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use keelet_model::{
    ContainerSpec, Failure, Pod, api, fields, items, launch::ContainerLaunch, objects::ServiceLink,
    resources::Resources, text::expand,
};

use super::{env_file, lossy_text, text};
use crate::cri;

const LONGEST_FILE_KEY: usize = 128;
const LONGEST_FILE_VALUE: usize = 32 << 10;

/// The content of each file that a `fileKeyRef` names and that exists, by volume and path.
pub(crate) type EnvFiles = BTreeMap<(String, String), Vec<u8>>;

/// It has no `Debug`, because values can be secrets.
#[derive(Default)]
pub(crate) struct Environment(BTreeMap<String, String>);

/// A ConfigMap or a Secret.
enum Table<'a> {
    ConfigMap(&'a api::ConfigMap),
    Secret(&'a api::Secret),
}

struct Sources<'a> {
    pod: &'a Pod,
    launch: &'a ContainerLaunch,
    files: &'a EnvFiles,
    allocatable: &'a Resources,
}

impl Environment {
    /// From weakest to strongest: device plugins, services, `envFrom`, `env`.
    pub(crate) fn new(
        pod: &Pod,
        container: &ContainerSpec,
        launch: &ContainerLaunch,
        files: &EnvFiles,
        allocatable: &Resources,
    ) -> Result<Self, Failure> {
        let sources = Sources { pod, launch, files, allocatable };
        let mut environment = Self::default();
        for service in &launch.env_sources.services {
            environment.link(service);
        }
        for source in items(&container.env_from) {
            let table = match (&source.config_map_ref, &source.secret_ref) {
                (Some(map), _) => sources.config_map(&map.name),
                (None, Some(secret)) => sources.secret(&secret.name),
                (None, None) => None,
            };
            let Some(table) = table else { continue };
            for key in table.keys() {
                environment.0.extend(table.get(key)?.map(|value| ([text(&source.prefix), key].concat(), value)));
            }
        }
        for variable in items(&container.env) {
            let value = match (text(&variable.value), &variable.value_from) {
                ("", Some(source)) => sources.value(source)?,
                (value, _) => Some(environment.expand(value)),
            };
            environment.0.extend(value.map(|value| (variable.name.clone(), value)));
        }
        for (name, value) in launch.grants.env.iter().rev() {
            environment.0.entry(name.clone()).or_insert_with(|| value.clone());
        }
        Ok(environment)
    }

    /// A reference to an unknown variable stays as it is.
    pub(super) fn expand(&self, template: &str) -> String {
        expand(template, |name| self.0.get(name).map(String::as_str))
    }

    /// A reference to an unknown or empty variable is an error.
    pub(super) fn expand_fully(&self, template: &str) -> Result<String, Failure> {
        let mut missing = Vec::new();
        let expanded = expand(template, |name| {
            let value = self.0.get(name).map(String::as_str).filter(|value| !value.is_empty());
            if value.is_none() {
                missing.push(name.to_owned());
            }
            value
        });
        if missing.is_empty() {
            Ok(expanded)
        } else {
            Err(Failure::failed(format_args!("missing value for {}", missing.join(", "))))
        }
    }

    pub(super) fn into_pairs(self) -> Vec<cri::KeyValue> {
        self.0.into_iter().map(|(key, value)| cri::KeyValue { key, value }).collect()
    }

    fn link(&mut self, service: &ServiceLink) {
        let shout = |name: &str| name.to_ascii_uppercase().replace('-', "_");
        let prefix = shout(&service.name);
        let mut set = |suffix: &str, value: String| self.0.insert(format!("{prefix}_{suffix}"), value);
        set("SERVICE_HOST", service.ip.to_string());
        for (index, port) in service.ports.iter().enumerate() {
            let url = format!("{}://{}", port.protocol, SocketAddr::new(service.ip, port.port));
            if index == 0 {
                set("SERVICE_PORT", port.port.to_string());
                set("PORT", url.clone());
            }
            if !port.name.is_empty() {
                set(&format!("SERVICE_PORT_{}", shout(&port.name)), port.port.to_string());
            }
            let stem = format!("PORT_{}_{}", port.port, shout(port.protocol));
            set(&format!("{stem}_PROTO"), port.protocol.to_owned());
            set(&format!("{stem}_PORT"), port.port.to_string());
            set(&format!("{stem}_ADDR"), service.ip.to_string());
            set(&stem, url);
        }
    }
}

impl Sources<'_> {
    /// `None` where something optional is missing.
    fn value(&self, source: &api::EnvVarSource) -> Result<Option<String>, Failure> {
        if let Some(selector) = &source.field_ref {
            return self.field(&selector.field_path).map(Some);
        }
        if let Some(selector) = &source.resource_field_ref {
            return fields::resource(self.pod, &self.launch.name, selector, self.allocatable).map(Some);
        }
        if let Some(selector) = &source.file_key_ref {
            return self.file_value(selector);
        }
        let (table, key, optional) = match (&source.config_map_key_ref, &source.secret_key_ref) {
            (Some(map), _) => (self.config_map(&map.name), &map.key, map.optional),
            (None, Some(secret)) => (self.secret(&secret.name), &secret.key, secret.optional),
            (None, None) => return Ok(Some(String::new())),
        };
        let Some(table) = table else { return Ok(None) };
        match table.get(key)? {
            None if optional != Some(true) => {
                Err(Failure::failed(format_args!("couldn't find key {key} in {}", table.title())))
            }
            value => Ok(value),
        }
    }

    fn field(&self, path: &str) -> Result<String, Failure> {
        let (ips, most) = match path {
            "status.podIP" => (&self.launch.pod_ips, 1),
            "status.podIPs" => (&self.launch.pod_ips, usize::MAX),
            "status.hostIP" => (&self.launch.host_ips, 1),
            "status.hostIPs" => (&self.launch.host_ips, usize::MAX),
            _ => return fields::field(self.pod, path),
        };
        Ok(ips.iter().take(most).map(IpAddr::to_string).collect::<Vec<_>>().join(","))
    }

    fn file_value(&self, selector: &api::FileKeySelector) -> Result<Option<String>, Failure> {
        let api::FileKeySelector { key, path, volume_name, optional } = selector;
        let fault = |cause: &dyn std::fmt::Display| {
            Failure::failed(format_args!(
                "environment variable key {key:?} {cause} in file {path:?} of volume {volume_name:?}"
            ))
        };
        if key.len() > LONGEST_FILE_KEY {
            return Err(fault(&"exceeds maximum length of 128 characters"));
        }
        let file =
            self.files.get(&(volume_name.clone(), path.clone())).map(|bytes| lossy_text(bytes)).unwrap_or_default();
        let value = env_file::lookup(&file, key).map_err(|error| {
            Failure::failed(format_args!("couldn't parse env file {path:?} of volume {volume_name:?}: {error}"))
        })?;
        match value {
            None if *optional != Some(true) => Err(fault(&"not found")),
            Some(value) if value.len() > LONGEST_FILE_VALUE => {
                Err(fault(&"has a value that exceeds maximum size of 32KB"))
            }
            Some(value) if value.contains('\0') => Err(fault(&"has a value with a NUL byte")),
            value => Ok(value),
        }
    }

    /// One that is absent was optional: the sources would not have been handed over otherwise.
    fn config_map(&self, name: &str) -> Option<Table<'_>> {
        self.launch.env_sources.config_maps.get(name).map(|map| Table::ConfigMap(map))
    }

    fn secret(&self, name: &str) -> Option<Table<'_>> {
        self.launch.env_sources.secrets.get(name).map(|secret| Table::Secret(&secret.0))
    }
}

impl Table<'_> {
    fn keys(&self) -> Vec<&String> {
        match self {
            Self::ConfigMap(map) => map.data.iter().flat_map(BTreeMap::keys).collect(),
            Self::Secret(secret) => secret.data.iter().flat_map(BTreeMap::keys).collect(),
        }
    }

    fn get(&self, key: &str) -> Result<Option<String>, Failure> {
        let bytes = match self {
            Self::ConfigMap(map) => map.data.as_ref().and_then(|data| data.get(key)).map(String::as_bytes),
            Self::Secret(secret) => secret.data.as_ref().and_then(|data| data.get(key)).map(|it| it.0.as_slice()),
        };
        let Some(bytes) = bytes else { return Ok(None) };
        // runc would refuse a NUL too, but with the value in its message.
        if bytes.contains(&0) {
            return Err(Failure::failed(format_args!(
                "key {key} in {} has a NUL byte, and cannot be a variable",
                self.title()
            )));
        }
        // The runtime writes the environment as JSON, so a byte that is not UTF-8 comes to this under the kubelet too.
        Ok(Some(lossy_text(bytes)))
    }

    fn title(&self) -> String {
        let (kind, meta) = match self {
            Self::ConfigMap(map) => ("ConfigMap", &map.metadata),
            Self::Secret(secret) => ("Secret", &secret.metadata),
        };
        format!("{kind} {}/{}", text(&meta.namespace), text(&meta.name))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{FakeObjects, launch, pod, seeded};

    async fn gathered(container: Value) -> Result<Environment, Failure> {
        let pod = pod(json!({"containers": [container]}));
        let launch =
            ContainerLaunch { env_sources: crate::read_env_sources(&FakeObjects, &pod, "main").await?, ..launch() };
        let files = [(("v".into(), "app.env".into()), b"WORD='hello'\n".to_vec())].into();
        Environment::new(&pod, &pod.spec().containers[0], &launch, &files, &Resources::new())
    }

    #[tokio::test]
    async fn variables_come_from_every_source_in_order() {
        let environment = gathered(json!({
            "name": "main",
            "envFrom": [{"configMapRef": {"name": "map"}}, {"prefix": "S_", "secretRef": {"name": "secret"}},
                        {"secretRef": {"name": "absent", "optional": true}}],
            "env": [{"name": "COLOUR", "value": "not $(COLOUR) $$(COLOUR) $(LATE) $A $(A"},
                    {"name": "LATE", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
                    {"name": "GONE", "valueFrom": {"configMapKeyRef": {"name": "map", "key": "x", "optional": true}}}],
        }));
        assert_eq!(
            environment
                .await
                .unwrap()
                .expand("$(COLOUR)|$(LATE)|$(GONE)|$(S_PIN)|$(MY_DB_PORT)|$(MY_DB_SERVICE_PORT_SQL)"),
            "not red $(COLOUR) $(LATE) $A $(A|10.0.0.5,fd00::5|$(GONE)|1234|tcp://[fd00::db]:5432|5432"
        );
    }

    #[tokio::test]
    async fn what_is_missing_is_named() {
        for (name, message) in
            [("absent", r#"secret "absent" not found"#), ("secret", "couldn't find key k in Secret ns/secret")]
        {
            let env = json!([{"name": "V", "valueFrom": {"secretKeyRef": {"name": name, "key": "k"}}}]);
            assert_eq!(gathered(json!({"name": "main", "env": env})).await.err().unwrap().message, message);
        }
    }

    #[tokio::test]
    async fn a_secret_need_not_be_utf8_and_its_values_stay_out_of_debug() {
        let main =
            json!({"name": "main", "envFrom": [{"secretRef": {"name": "binary"}}, {"secretRef": {"name": "secret"}}]});
        let sources = crate::read_env_sources(&FakeObjects, &pod(json!({"containers": [main]})), "main").await.unwrap();
        let shown = format!("{sources:?}");
        assert!(shown.contains("binary") && !shown.contains("PIN") && !shown.contains("49, 50"), "{shown}");
        assert_eq!(gathered(main).await.unwrap().expand("$(KEY)"), "ab\u{fffd}\u{fffd}cd");
    }

    #[tokio::test]
    async fn a_variable_comes_from_a_file_unless_it_is_missing() {
        let from_file = async |path, key, optional| {
            let selector = json!({"volumeName": "v", "path": path, "key": key, "optional": optional});
            let main = json!({"name": "main", "env": [{"name": "V", "valueFrom": {"fileKeyRef": selector}}]});
            gathered(main).await.map(|environment| environment.expand("$(V)")).unwrap_or_else(|failure| failure.message)
        };
        assert_eq!(from_file("app.env", "WORD", false).await, "hello");
        assert_eq!(from_file("absent", "WORD", true).await, "$(V)");
        assert_eq!(
            from_file("app.env", "OTHER", false).await,
            r#"environment variable key "OTHER" not found in file "app.env" of volume "v""#
        );
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn doubling_dollars_protects_any_text(text in "[$()aé]{0,12}") {
            prop_assert_eq!(expand(&text.replace('$', "$$"), |_| Some("!")), text);
        }
    }
}
