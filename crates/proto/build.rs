use std::{env, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let public = protox::compile(["shardwright/v1/controller.proto"], ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("reflection.bin"), public.encode_to_vec())?;

    let all = protox::compile(
        ["shardwright/v1/controller.proto", "shardwright/stored/controller.proto"],
        ["proto"],
    )?;
    // Ordered maps, because an encoding that is hashed or stored must be the same on every replica.
    let generator =
        tonic_prost_build::configure().btree_map(".").bytes(".").build_client(false).build_transport(false);
    Ok(generator.compile_fds(all)?)
}
