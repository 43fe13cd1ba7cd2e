//! A store archives to SeaweedFS, through a relay that fails, delays and cuts requests, and is restored through it too.

use std::{
    collections::BTreeSet,
    fs, io,
    path::Path,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shardwright_testkit::{Cluster, Process, dial_tcp, eventually, free_address};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::sleep,
};

const URL: &str = "s3://backups/some/folder";
const SECRET: &str = "only-for-this-test";
const SLOW_DOWN: &[u8] = b"HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// Starts it on loopback, and gives its S3 address.
async fn seaweed(cluster: &Cluster) -> Result<(Process, String)> {
    let s3 = free_address();
    let split =
        |address: &str| address.split_once(':').map(|(host, port)| (host.to_owned(), port.to_owned()));
    let (host, port) = split(&s3).context("no port")?;
    let identity = json!({ "name": "test", "credentials": [{ "accessKey": "test", "secretKey": SECRET }], "actions": ["Admin"] });
    fs::write(cluster.path("s3.json"), json!({ "identities": [identity] }).to_string())?;
    let mut command = Command::new("weed");
    command.current_dir(cluster.path("")).args([
        "server",
        "-dir=.",
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
    ]);
    command.args([format!("-ip={host}"), format!("-s3.port={port}")]);
    command.args(["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32"]);
    command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
    for part in ["master", "volume", "filer"] {
        command.arg(format!("-{part}.port={}", split(&free_address()).context("no port")?.1));
    }
    let server = cluster.spawn("seaweed", command);
    let mut create = tokio::process::Command::new("curl");
    create.args([
        "--silent",
        "--fail",
        "--noproxy",
        "*",
        "--request",
        "PUT",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
    ]);
    create.args([
        "--header",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        "--user",
        &format!("test:{SECRET}"),
        &format!("http://{s3}/backups"),
    ]);
    eventually("SeaweedFS has the bucket", async || {
        create.output().await.ok().filter(|it| it.status.success())
    })
    .await;
    Ok((server, s3))
}

/// Of every eight requests, one gets a 503, one is carried out and loses its answer, and one waits. A request that
/// has failed passes next time, so that chance cannot use up all of its tries.
async fn relay(mut near: TcpStream, s3: String, requests: Arc<AtomicU64>) -> io::Result<()> {
    static FAILED: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());
    let mut far = TcpStream::connect(s3).await?;
    let (mut request, mut answer, mut loses_answer) = (vec![0; 64 << 10], vec![0; 64 << 10], false);
    loop {
        tokio::select! {
            count = near.read(&mut request) => {
                let bytes = &request[..count?];
                let is_start = ["GET /", "PUT /", "POST /", "DELETE /"].iter().any(|it| bytes.starts_with(it.as_bytes()));
                let line = bytes.split(|&byte| byte == b'\r').next().unwrap_or_default();
                let is_new = is_start && !FAILED.lock().unwrap().remove(line);
                let turn = is_new.then(|| requests.fetch_add(1, Relaxed) % 8);
                FAILED.lock().unwrap().extend(matches!(turn, Some(1 | 4)).then(|| line.to_vec()));
                match turn {
                    _ if bytes.is_empty() => return Ok(()),
                    Some(1) => return near.write_all(SLOW_DOWN).await,
                    Some(4) => loses_answer = true,
                    Some(6) => sleep(Duration::from_millis(400)).await,
                    _ => {}
                }
                far.write_all(bytes).await?;
            }
            count = far.read(&mut answer) => match count? {
                count if count == 0 || loses_answer => return Ok(()),
                count => near.write_all(&answer[..count]).await?,
            },
        }
    }
}

pub async fn run(binary: &Path) -> Result<()> {
    let cluster = Cluster::start(binary, 1).await;
    let (mut server, s3) = seaweed(&cluster).await?;
    let (endpoint, requests) = (free_address(), Arc::new(AtomicU64::new(0)));
    let (listener, count) = (TcpListener::bind(&endpoint).await?, requests.clone());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(relay(socket, s3.clone(), count.clone()));
        }
    });
    let command = |words: &str, secret: &str| {
        let mut command = cluster.command(words);
        command.envs([
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", secret),
            ("AWS_ALLOW_HTTP", "true"),
        ]);
        command.env("AWS_ENDPOINT", format!("http://{endpoint}")).env("NO_PROXY", "*");
        command
    };
    let run = async |words: &str| {
        let output =
            tokio::process::Command::from(command(&format!("{words} --json"), SECRET)).output().await?;
        ensure!(output.status.success(), "`{words}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice::<Value>(&output.stdout)?)
    };
    let start = async |name: &str, flags: &str| {
        let (address, redis) = (free_address(), free_address());
        let words =
            format!("store --standalone --listen {address} --redis {redis} --data-dir {name} {flags}");
        let node = cluster.spawn(name, command(&words, SECRET));
        (node, eventually("it listens", async || dial_tcp()(redis.clone()).await.ok()).await, address)
    };
    let moment = async || {
        sleep(Duration::from_millis(5)).await;
        let now = SystemTime::now();
        sleep(Duration::from_millis(5)).await;
        now
    };

    let (node, mut client, address) = start("first", &format!("--archive {URL} --archive-keep 12s")).await;
    let status = async || run(&format!("status --endpoints {address}")).await.ok();
    let until_archived = async || {
        let now = moment().await.duration_since(SystemTime::UNIX_EPOCH)?.as_millis() as u64;
        let end = |status: Value| status["store"]["archive"]["window"].as_array()?.last()?["to_ms"].as_u64();
        eventually("the archive catches up", async || end(status().await?).filter(|&end| end >= now)).await;
        anyhow::Ok(())
    };
    until_archived().await?;
    let (began, mut writes) = (Instant::now(), 0);
    let mut write = async || {
        writes += 1;
        ensure!(
            client.run(&format!("SET key{writes} {:032x}", rand::random::<u128>())).await == "+OK",
            "a write failed"
        );
        sleep(Duration::from_millis(2)).await;
        Ok(writes)
    };
    server.pause();
    while status().await.is_none_or(|it| it["healthy"] == true) {
        write().await?;
        ensure!(
            began.elapsed() < Duration::from_secs(120),
            "`status` does not show that the archive is away"
        );
    }
    server.resume();
    // Until the first base has expired.
    let oldest = |listed: &Value| listed["clusters"][0]["window"][0]["from"].clone();
    let first_base = oldest(&run(&format!("archive list --archive {URL}")).await?);
    while oldest(&run(&format!("archive list --archive {URL}")).await?) == first_base {
        for _ in 0..100 {
            write().await?;
        }
        ensure!(began.elapsed() < Duration::from_secs(240), "nothing expires");
    }
    let (kept, time) = (write().await?, humantime::format_rfc3339_millis(moment().await));
    ensure!(client.run("FLUSHALL").await == "+OK", "FLUSHALL failed");
    until_archived().await?;
    drop(node);

    run(&format!("restore --archive {URL} --at {time} --data-dir second")).await?;
    let restored = start("second", "").await.1.run("DBSIZE").await;
    ensure!(restored.integer() == Some(kept), "{kept} keys were written, and {restored:?} came back");
    let verified = &run(&format!("archive verify --archive {URL}")).await?["clusters"][0];
    ensure!(verified["window"].as_array().map(Vec::len) == Some(1), "there is a gap: {verified}");
    let denied = tokio::process::Command::from(command(&format!("archive list --archive {URL}"), "wrong"))
        .output()
        .await?;
    ensure!(String::from_utf8_lossy(&denied.stderr).contains("403"), "a wrong secret is not named");
    println!(
        "{kept} keys came back, and {} bases agree, after {} requests",
        verified["bases_compared"],
        requests.load(Relaxed)
    );
    Ok(())
}
