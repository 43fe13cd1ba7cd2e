//! Builds release 0.2 from the repository's history, to run it beside today's code.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{cargo, source};

const COMMIT: &str = "375d506";
/// The example that uses the Rust API. Both trees have it.
pub const API_PROGRAM: &str = "released_api";

pub struct Released {
    /// Its source tree.
    pub tree: PathBuf,
    /// Its binary, with its examples in `examples`.
    pub built: PathBuf,
}

/// Builds it in the same profile as the programs in `built`, reusing the dependencies that were compiled for those.
pub fn build(built: &Path) -> Result<Released> {
    let target = built.parent().context("the build directory has no parent")?;
    let profile = built.file_name().context("the build directory has no name")?;
    let folder = target.join("released").join(COMMIT);
    let tree = folder.join("source");
    if !tree.exists() {
        fs::create_dir_all(&folder)?;
        let draft = tempfile::TempDir::new_in(&folder)?;
        let archive = folder.join("source.tar");
        let git = Command::new("git")
            .current_dir(source(""))
            .args(["archive", COMMIT, "-o"])
            .arg(&archive)
            .status()?;
        ensure!(git.success(), "commit {COMMIT} is not in this clone; run `git fetch --unshallow`");
        // With fresh times, so that cargo trusts nothing that it once built of this version from other sources.
        ensure!(Command::new("tar").arg("-xmf").arg(&archive).current_dir(&draft).status()?.success());
        fs::rename(draft.keep(), &tree)?;
    }

    let mut cargo = cargo();
    cargo
        .args(["build", "--quiet", "--locked", "--bin", "shardwright", "--manifest-path"])
        .arg(tree.join("Cargo.toml"));
    if profile == "release" {
        cargo.args(["--release", "--package", "shardwright"]);
    }
    cargo
        .args(["--example", API_PROGRAM])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", target);
    ensure!(cargo.status()?.success(), "release 0.2 did not build");
    Ok(Released { tree, built: folder.join(profile) })
}
