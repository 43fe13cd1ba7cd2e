//! The log of a long-running process.
//!
//! Lines go through a bounded queue to a thread that writes them to standard error. So a destination that is slow, full
//! or gone never holds up the process: it loses lines, and those are counted.

use std::{
    io::{self, IsTerminal, Write},
    panic,
    sync::{
        OnceLock,
        atomic::Ordering::Relaxed,
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

use shardwright_host::vitals::LOST_LOG_LINES;
use tracing_subscriber::EnvFilter;

/// Our own events, and none of the libraries': they report every missed heartbeat, and whatever matters reaches us as an
/// error.
pub const FILTER: &str = "off,shardwright=info";
const QUEUE_LINES: usize = 4096;
/// How long a process that is exiting waits for its last lines to be written.
const EXIT_WAIT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Job>> = OnceLock::new();

type Job = Box<dyn FnOnce() + Send>;

/// Each write is one whole line.
struct Queued;

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let owned = line.to_vec();
        let write = move || {
            if io::stderr().write_all(&owned).is_err() {
                LOST_LOG_LINES.fetch_add(1, Relaxed);
            }
        };
        if QUEUE.get().is_none_or(|queue| queue.try_send(Box::new(write)).is_err()) {
            LOST_LOG_LINES.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Logs what passes `default_filter`, unless `SHARDWRIGHT_LOG` has another filter.
pub fn start(json: bool, default_filter: &str) -> io::Result<()> {
    let (queue, jobs) = mpsc::sync_channel::<Job>(QUEUE_LINES);
    thread::Builder::new().name("log".to_owned()).spawn(|| jobs.into_iter().for_each(|job| job()))?;
    QUEUE.set(queue).ok();
    panic::set_hook(Box::new(|panic| drop(Queued.write(format!("{panic}\n").as_bytes()))));

    let chosen = std::env::var("SHARDWRIGHT_LOG").ok().filter(|filter| !filter.trim().is_empty());
    let filter = chosen.and_then(|filter| EnvFilter::try_new(filter).ok());
    let filter = filter.unwrap_or_else(|| default_filter.into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Queued).with_target(false);
    if json {
        log.json().init();
    } else {
        log.with_ansi(io::stderr().is_terminal()).init();
    }
    Ok(())
}

/// Runs `last_words` after the lines that are queued. Gives `None` if the log's destination does not take them soon.
pub fn finish<T: Send + 'static>(last_words: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let Some(queue) = QUEUE.get() else { return Some(last_words()) };
    let (sender, result) = mpsc::channel();
    thread::spawn(move || queue.send(Box::new(move || drop(sender.send(last_words())))).ok());
    result.recv_timeout(EXIT_WAIT).ok()
}
