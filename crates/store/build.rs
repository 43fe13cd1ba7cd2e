fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let serde = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
    let mut config = prost_build::Config::new();
    for reported in [".store.Report", ".store.Node", ".store.Progress", ".store.Archive"] {
        config.type_attribute(reported, serde);
    }
    // Few requests have these, and every request is moved about.
    config.boxed(".store.Request.transaction").boxed(".store.Request.effects").boxed(".store.Request.caller");
    config.extern_path(".redis", "::shardwright_redis::pb");
    let imported = std::env::var("DEP_SHARDWRIGHT_REDIS_PROTO")?;
    Ok(config
        .bytes(["."])
        .btree_map([".store.Report"])
        .compile_fds(protox::compile(["store.proto"], ["proto", &imported])?)?)
}
