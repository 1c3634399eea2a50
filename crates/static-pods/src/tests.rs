mod decoding;
mod watching;

use super::*;

const PLAIN: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: main
    image: app:1
";

fn settings() -> StaticPodSettings {
    StaticPodSettings { node_name: "node1".into(), ..StaticPodSettings::default() }
}
