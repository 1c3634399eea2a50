//! Generates the plugins' messages. Calls go through `grpc`, so no client or server is generated.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = [
        "registration.proto",
        "csi.proto",
        "device_plugin.proto",
        "dra.proto",
        "dra_health.proto",
        "pod_resources.proto",
        "pods.proto",
    ];
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug([".csi.v1"]) // These carry secrets.
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
