//! A container's environment variables, and `$(VAR)` references to them.

use std::{collections::BTreeMap, net::IpAddr, net::SocketAddr, sync::Arc};

use keelet_model::{
    Failure, Pod, api, fields, items,
    launch::ContainerLaunch,
    objects::{Objects, Secret, ServiceLink},
    resources::Resources,
    text::expand,
};

use super::text;
use crate::cri;

/// It has no `Debug`, because values can be secrets.
#[derive(Default)]
pub(crate) struct Environment(BTreeMap<String, String>);

/// A ConfigMap or a Secret.
enum Table {
    Plain(Arc<api::ConfigMap>),
    Secret(Secret),
}

struct Sources<'a> {
    objects: &'a dyn Objects,
    pod: &'a Pod,
    launch: &'a ContainerLaunch,
    allocatable: &'a Resources,
}

impl Environment {
    /// From weakest to strongest: device plugins, services, `envFrom`, `env`.
    pub(crate) async fn gather(
        objects: &dyn Objects,
        pod: &Pod,
        container: &api::Container,
        launch: &ContainerLaunch,
        allocatable: &Resources,
    ) -> Result<Self, Failure> {
        let sources = Sources { objects, pod, launch, allocatable };
        let mut environment = Self::default();
        for service in objects.services(pod).await.map_err(Failure::failed)? {
            environment.link(&service);
        }
        for source in items(&container.env_from) {
            let table = match (&source.config_map_ref, &source.secret_ref) {
                (Some(map), _) => sources.config_map(&map.name, map.optional).await?,
                (None, Some(secret)) => sources.secret(&secret.name, secret.optional).await?,
                (None, None) => None,
            };
            let Some(table) = table else { continue };
            for key in table.keys() {
                environment.0.extend(table.get(key)?.map(|value| ([text(&source.prefix), key].concat(), value)));
            }
        }
        for variable in items(&container.env) {
            let value = match (text(&variable.value), &variable.value_from) {
                ("", Some(source)) => sources.value(&variable.name, source).await?,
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
            missing.extend(value.is_none().then(|| name.to_owned()));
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
    async fn value(&self, variable: &str, source: &api::EnvVarSource) -> Result<Option<String>, Failure> {
        if let Some(selector) = &source.field_ref {
            return self.field(&selector.field_path).map(Some);
        }
        if let Some(selector) = &source.resource_field_ref {
            return fields::resource(self.pod, &self.launch.name, selector, self.allocatable).map(Some);
        }
        let (table, key, optional) = match (&source.config_map_key_ref, &source.secret_key_ref) {
            (Some(map), _) => (self.config_map(&map.name, map.optional).await?, &map.key, map.optional),
            (None, Some(secret)) => (self.secret(&secret.name, secret.optional).await?, &secret.key, secret.optional),
            (None, None) if source.file_key_ref.is_some() => {
                return Err(Failure::failed(format_args!("env {variable:?}: the alpha fileKeyRef is not supported")));
            }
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

    async fn config_map(&self, name: &str, optional: Option<bool>) -> Result<Option<Table>, Failure> {
        let map = self.objects.config_map(self.pod, name).await.map_err(Failure::failed)?;
        required(map.map(Table::Plain), "configmap", name, optional)
    }

    async fn secret(&self, name: &str, optional: Option<bool>) -> Result<Option<Table>, Failure> {
        let secret = self.objects.secret(self.pod, name).await.map_err(Failure::failed)?;
        required(secret.map(Table::Secret), "secret", name, optional)
    }
}

fn required(table: Option<Table>, kind: &str, name: &str, optional: Option<bool>) -> Result<Option<Table>, Failure> {
    if table.is_none() && optional != Some(true) {
        return Err(Failure::failed(format_args!("{kind} {name:?} not found")));
    }
    Ok(table)
}

impl Table {
    fn keys(&self) -> Vec<&String> {
        match self {
            Self::Plain(map) => map.data.iter().flat_map(BTreeMap::keys).collect(),
            Self::Secret(secret) => secret.0.data.iter().flat_map(BTreeMap::keys).collect(),
        }
    }

    fn get(&self, key: &str) -> Result<Option<String>, Failure> {
        let bytes = match self {
            Self::Plain(map) => map.data.as_ref().and_then(|data| data.get(key)).map(String::as_bytes),
            Self::Secret(secret) => secret.0.data.as_ref().and_then(|data| data.get(key)).map(|it| it.0.as_slice()),
        };
        let Some(bytes) = bytes else { return Ok(None) };
        // runc would refuse a NUL too, but with the value in its message.
        let value = str::from_utf8(bytes).ok().filter(|value| !value.contains('\0'));
        value.map(|value| Some(value.to_owned())).ok_or_else(|| {
            Failure::failed(format_args!("key {key} in {} is binary, and cannot be a variable", self.title()))
        })
    }

    fn title(&self) -> String {
        let (kind, meta) = match self {
            Self::Plain(map) => ("ConfigMap", &map.metadata),
            Self::Secret(secret) => ("Secret", &secret.0.metadata),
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
        Environment::gather(&FakeObjects, &pod, &pod.spec().containers[0], &launch(), &Resources::new()).await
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

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn doubling_dollars_protects_any_text(text in "[$()aé]{0,12}") {
            prop_assert_eq!(expand(&text.replace('$', "$$"), |_| Some("!")), text);
        }
    }
}
