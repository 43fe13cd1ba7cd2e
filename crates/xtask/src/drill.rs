//! The drill, used on ourselves. The Go services are built in a module outside the checkout, as a user's would be.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{
    StreamExt, TryStreamExt,
    future::{try_join, try_join_all},
    stream,
};
use serde_json::{Value, json};
use tokio::{process::Command, sync::Semaphore};

use crate::source;

/// A drill of a debug build takes up to half a core, and has under a second in which to see a late deadline. So of two
/// cores some must stay idle.
const AT_ONCE: usize = 3;
const COUNT: &str = "http://{server}/count?key={key}";
const PROXY: &str = r#"exec "$0" worker --proxy "$SHARDWRIGHT_SERVER" --upstream "127.0.0.1:$SHARDWRIGHT_SPARE_PORT" --key query:key -- \
    node -e 'require("http").createServer((_, it) => it.end()).listen(process.env.SHARDWRIGHT_SPARE_PORT, "127.0.0.1")'"#;

/// Edits of the Go package, each a file with its right and its wrong text, and words that the drill must say of them.
struct Mistake {
    name: &'static str,
    edits: &'static [[&'static str; 3]],
    diagnosis: &'static str,
}

const MISTAKES: [Mistake; 3] = [
    Mistake {
        name: "no-guard",
        edits: &[["http.go", "forward.ServeHTTP(response, r)", "forward.FlushInterval = 0"]],
        diagnosis: "no guard",
    },
    Mistake {
        name: "timer",
        edits: &[
            ["guard.go", "|| g.lease.left() <= 0", "|| g.lease.ctx.Err() != nil"],
            ["session.go", "min(s.lease.left(), 500*time.Millisecond)", "10*time.Second"],
        ],
        diagnosis: "timer",
    },
    Mistake {
        name: "deadline-from-reply",
        edits: &[
            ["session.go", "s.renewed(sent, reply.KeepServing)", "s.renewed(uptime(), reply.KeepServing)"],
            // It waits for a late reply, too. If it gave up after a fifth of the lease, the overlap would be a twelfth of it.
            ["session.go", "min(max(interval, 250*time.Millisecond), time.Second)", "s.length()"],
        ],
        diagnosis: "counted from a renewal's reply",
    },
];

async fn build_go(module: &Path, mistake: Option<&Mistake>) -> Result<PathBuf> {
    let (package, name) = (source("go").canonicalize()?, mistake.map_or("right", |it| it.name));
    let requirement = format!(
        "module mine\ngo 1.24\nrequire shardwright v0.3.0\nreplace shardwright => {}\n",
        package.display()
    );
    fs::write(module.join("go.mod"), requirement)?;
    fs::copy(package.join("examples/counter/main.go"), module.join("main.go"))?;
    let mut replaced = json!({});
    for [file, right, wrong] in mistake.iter().flat_map(|it| it.edits) {
        let (original, planted) = (package.join(file), module.join(format!("{name}-{file}.planted")));
        let text = fs::read_to_string(if planted.exists() { &planted } else { &original })?;
        ensure!(text.matches(right).count() == 1, "{file} no longer has the line that {name} is planted in");
        fs::write(&planted, text.replace(right, wrong))?;
        replaced[original.display().to_string()] = json!(planted);
    }
    fs::write(module.join("overlay.json"), json!({ "Replace": replaced }).to_string())?;
    let mut build = Command::new("go");
    build
        .args(["build", "-overlay", "overlay.json", "-o", name])
        .current_dir(module)
        .envs([("GOPROXY", "off"), ("CGO_ENABLED", "0")]);
    ensure!(build.status().await.context("cannot run go")?.success(), "{name} does not build");
    Ok(module.join(name))
}

pub async fn run(built: &Path, seeds: u64) -> Result<()> {
    let (binary, scratch) = (built.join("shardwright"), tempfile::tempdir()?);
    let running = Semaphore::new(AT_ONCE);
    let drill = async |probe: &str, seed: u64, service: Vec<OsString>| {
        let _permit = running.acquire().await?;
        let mut command = Command::new(&binary);
        command.args(["drill", "--json", "--probe", probe, "--seed", &seed.to_string(), "--"]).args(service);
        command.current_dir(scratch.path()).env("PYTHONPATH", source("python/src")).kill_on_drop(true);
        let (began, output) = (Instant::now(), command.output().await?);
        let report: Value = serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        anyhow::Ok((output.status.code(), report, began.elapsed()))
    };
    let shell =
        |script: &str, program: PathBuf| vec!["sh".into(), "-c".into(), script.into(), program.into()];
    let examples = [
        ("Go", COUNT, vec![build_go(scratch.path(), None).await?.into()]),
        (
            "Rust",
            "http://{server}/{key}",
            shell(r#"exec "$0" "$SHARDWRIGHT_GROUP" "$SHARDWRIGHT_SERVER""#, built.join("examples/counter")),
        ),
        (
            "Python",
            "http://{server}/{key}",
            shell(
                r#"exec python3 "$0" "$SHARDWRIGHT_GROUP" "${SHARDWRIGHT_SERVER#*:}""#,
                source("examples/service.py"),
            ),
        ),
        ("proxy", COUNT, shell(PROXY, binary.clone())),
    ];
    let mut planted = Vec::new();
    for mistake in &MISTAKES {
        planted.push((mistake, build_go(scratch.path(), Some(mistake)).await?));
    }

    let passing = examples.into_iter().zip(1..).map(async |((name, probe, service), seed)| {
        let (status, report, _) = drill(probe, seed, service).await?;
        ensure!(status == Some(0) && report["ineffective"] == 0, "the {name} example: {report:#}");
        println!("{name}: {}", report["summary"]);
        Ok(())
    });
    let catching = planted.into_iter().map(async |(Mistake { name, diagnosis, .. }, service)| {
        let catching = stream::iter(0..seeds).map(async |seed| {
            let (status, report, took) = drill(COUNT, seed, vec![service.clone().into()]).await?;
            let is_named =
                report["violation"]["likely_mistake"].as_str().is_some_and(|it| it.contains(diagnosis));
            ensure!(status == Some(1) && is_named, "{name} was missed: {report:#}");
            Ok(took)
        });
        let slowest = catching
            .buffer_unordered(AT_ONCE)
            .try_fold(Duration::ZERO, async |most, took| Ok(most.max(took)))
            .await?;
        println!("{name}: caught on each of {seeds} seeds, after {slowest:.0?} at most");
        Ok(())
    });
    try_join(try_join_all(passing), try_join_all(catching)).await.map(drop)
}
