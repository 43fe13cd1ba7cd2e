//! A worker's proxy beside HAProxy and nginx, each with one thread, in front of the same nginx. `wrk` makes the load.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use shardwright_testkit::{Cluster, Process, eventually, free_address};
use tokio::{net::TcpStream, process::Command};

use super::latencies::compare_memory;

const ROUNDS: usize = 5;

fn nginx(cluster: &Cluster, name: &str, http: &str) -> Result<Process> {
    let directory = cluster.path("").display().to_string();
    let common =
        "access_log off; keepalive_requests 100000000; client_max_body_size 0; client_body_temp_path .;";
    let settings =
        format!("daemon off; master_process off; pid {name}.pid; events {{}} http {{ {common} {http} }}");
    fs::write(cluster.path(&format!("{name}.conf")), settings)?;
    let mut command = std::process::Command::new("nginx");
    command.args(["-p", &directory, "-e", "stderr", "-c", &format!("{name}.conf")]);
    Ok(cluster.spawn(name, command))
}

async fn output(program: &str, words: &str) -> Result<String> {
    let output = Command::new(program)
        .args(words.split(' '))
        .output()
        .await
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Requests a second.
async fn rate(address: &str, connections: u32) -> Result<f64> {
    let report = output("wrk", &format!("-t1 -c{connections} -d2s http://{address}/?user=ann")).await?;
    ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    Ok(report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:"))
        .context("wrk gave no rate")?
        .trim()
        .parse()?)
}

pub async fn run(binary: &Path) -> Result<()> {
    let cluster = Cluster::start(binary, 1).await;
    let [upstream, of_nginx, of_haproxy, holder, other] = [(); 5].map(|()| free_address());
    let locations =
        "location / { return 200 ok; } location /files { root .; dav_methods PUT; create_full_put_path on; }";
    let _upstream = nginx(&cluster, "upstream", &format!("server {{ listen {upstream}; {locations} }}"))?;
    let pass = "proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_set_header X-Forwarded-For $remote_addr;";
    let pool = format!("upstream pool {{ server {upstream}; keepalive 128; keepalive_requests 100000000; }}");
    let _nginx =
        nginx(&cluster, "nginx", &format!("{pool} server {{ listen {of_nginx}; location / {{ {pass} }} }}"))?;
    let timeouts = "timeout connect 5s\ntimeout client 30s\ntimeout server 30s";
    let section = format!(
        "bind {of_haproxy}\nmode http\n{timeouts}\noption forwardfor\nhttp-reuse always\nserver upstream {upstream}"
    );
    fs::write(
        cluster.path("haproxy.cfg"),
        format!("global\nnbthread 1\nmaxconn 1000\nlisten proxy\n{section}\n"),
    )?;
    let mut command = std::process::Command::new("haproxy");
    command.arg("-f").arg(cluster.path("haproxy.cfg"));
    let _haproxy = cluster.spawn("haproxy", command);

    cluster.run("map create m --shards 1 --mode leased").await;
    let worker = |group, port| {
        cluster.spawn(
            group,
            cluster.command(&format!(
                "worker --map m --group {group} --proxy {port} --upstream {upstream} --key query:user"
            )),
        )
    };
    let first = worker("a", &holder);
    cluster.until_shared_by("m", 1).await;
    let workers = [first, worker("b", &other)];
    let ways = [
        ("direct", &upstream),
        ("nginx", &of_nginx),
        ("HAProxy", &of_haproxy),
        ("Shardwright", &holder),
        ("the same, forwarded", &other),
    ];
    for (_, address) in ways {
        eventually("it listens", async || TcpStream::connect(address).await.ok()).await;
    }

    for connections in [64, 1] {
        let mut rounds = ways.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for ((_, address), rates) in ways.iter().zip(&mut rounds) {
                rates.push(rate(address, connections).await?);
            }
        }
        let rates = rounds.map(|mut rates| *rates.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        let (best, added) = (rates[1].max(rates[2]), |rate: f64| (1.0 / rate - 1.0 / rates[0]).max(0.0));
        println!("A small GET, connections: {connections}");
        for ((name, _), rate) in ways.iter().zip(rates) {
            match connections {
                1 => println!(
                    "  {name}: adds {:.1?}, {:.2}x what the faster peer does",
                    Duration::from_secs_f64(added(rate)),
                    added(rate) / added(best)
                ),
                _ => println!("  {name}: {:.1}k/s, {:.2}x the faster peer", rate / 1000.0, rate / best),
            }
        }
    }

    let mut peaks = Vec::new();
    for bytes in [10 << 20, 1 << 30] {
        let (file, url) = (cluster.path("body"), format!("http://{other}/files/body?user=ann"));
        fs::File::create(&file)?.set_len(bytes)?;
        output("curl", &format!("--fail --silent --show-error --upload-file {} {url}", file.display()))
            .await?;
        ensure!(
            output(
                "curl",
                &format!("--fail --silent --output /dev/null --write-out %{{size_download}} {url}")
            )
            .await?
                == bytes.to_string()
        );
        peaks.extend(workers.iter().map(|worker| worker.memory("VmHWM")).max());
    }
    compare_memory(
        "a worker's peak memory after 10 MiB and after 1 GiB each way, forwarded",
        peaks[0],
        peaks[1],
    );
    Ok(())
}
