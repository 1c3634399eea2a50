fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".")
        .skip_debug([".runtime.v1.AuthConfig", ".runtime.v1.KeyValue"])
        .compile_fds(protox::compile(["cri.proto"], ["proto"])?)?;
    Ok(())
}
