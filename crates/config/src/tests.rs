mod distributions;
mod layers;
mod reference;
mod refusals;
mod releases;
mod syntax;

use std::fs;

use keelet_model::release::KubeletVersion;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Config, Error, Invocation, Loaded, from_args_as};

/// Whatever release this machine has recorded.
fn from_args<S: Into<std::ffi::OsString>>(args: impl IntoIterator<Item = S>) -> Result<Invocation, Error> {
    from_args_as(KubeletVersion::DEFAULT, args)
}

/// A directory of configuration files. `@` in flags, errors and warnings stands for its path.
struct Directory(TempDir);

impl Directory {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    fn write_text(&self, name: &str, text: &str) -> &Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self
    }

    fn write(&self, name: &str, mut fields: Value) -> &Self {
        fields["apiVersion"] = json!("kubelet.config.k8s.io/v1beta1");
        fields["kind"] = json!("KubeletConfiguration");
        self.write_text(name, &fields.to_string())
    }

    fn load(&self, flags: &str) -> Result<Loaded, Error> {
        match from_args(flags.replace('@', self.path()).split_whitespace()) {
            Ok(Invocation::Run(mut loaded)) => {
                for warning in &mut loaded.warnings {
                    *warning = warning.replace(self.path(), "@");
                }
                Ok(*loaded)
            }
            Ok(other) => panic!("{other:?}"),
            Err(error) => Err(Error(error.0.replace(self.path(), "@"))),
        }
    }
}

fn load(fields: Value, flags: &str) -> Result<Loaded, Error> {
    Directory::new().write("c.yaml", fields).load(&format!("--kubeconfig=/k --config=@/c.yaml {flags}"))
}

fn config(fields: Value, flags: &str) -> Config {
    load(fields, flags).unwrap().config
}

#[track_caller]
fn assert_shows(config: &Config, expected: Value) {
    let shown: Value = serde_json::from_str(&config.configz).unwrap();
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&shown["kubeletconfig"][field], value, "{field}");
    }
}
