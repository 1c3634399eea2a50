//! The messages generated from `proto/`.

#![allow(unreachable_pub)]

macro_rules! packages {
    ($($module:ident = $package:literal,)*) => {
        $(pub(crate) mod $module { include!(concat!(env!("OUT_DIR"), "/", $package, ".rs")); })*
    };
}

packages! {
    csi = "csi.v1",
    device = "v1beta1",
    dra = "k8s.io.kubelet.pkg.apis.dra.v1",
    dra_health = "v1alpha1",
    pod_resources = "v1",
    pods = "pods",
    registration = "pluginregistration",
}
