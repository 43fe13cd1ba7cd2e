fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    // The store's messages import these, so its build script is told where they are.
    println!("cargo::metadata=proto={}/proto", std::env::var("CARGO_MANIFEST_DIR")?);
    Ok(prost_build::Config::new().bytes(["."]).compile_fds(protox::compile(["redis.proto"], ["proto"])?)?)
}
