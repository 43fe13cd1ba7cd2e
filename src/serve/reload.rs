//! Reads a node's certificates and its tokens file again: on SIGHUP, and when the files change.

use std::{convert::Infallible, fs, path::PathBuf, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use shardwright_host::{
    blocking,
    net::Tls,
    vitals::{CERTIFICATE_EXPIRY, FAILING_RELOADS},
};
use shardwright_proto::access::Tokens;
use tokio::{signal::unix::Signal, time::timeout};

use super::tokens;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A certificate may have been refused only because it was not valid yet.
const RETRY_POLLS: u32 = 12;

/// One setting, and the files that it comes from.
pub struct Source {
    what: &'static str,
    files: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<()> + Send>,
    /// What the files held at the last attempt.
    contents: Vec<Option<Vec<u8>>>,
    /// How many polls ago the last attempt was, if it failed.
    polls_since_failure: Option<u32>,
}

impl Source {
    fn new(what: &'static str, files: Vec<PathBuf>, load: impl Fn() -> Result<()> + Send + 'static) -> Self {
        let contents = files.iter().map(|file| fs::read(file).ok()).collect();
        Self { what, files, load: Box::new(load), contents, polls_since_failure: None }
    }

    pub fn tls(tls: Tls, files: [PathBuf; 3]) -> Self {
        let publish_expiry = |tls: &Tls| CERTIFICATE_EXPIRY.store(tls.expiry().unwrap_or(0), Relaxed);
        publish_expiry(&tls);
        Self::new("certificates", files.to_vec(), move || {
            let [ca, certificate, key] = &files;
            tls.reload(ca, certificate, key)?;
            publish_expiry(&tls);
            Ok(())
        })
    }

    pub fn tokens(current: Tokens, admin: Option<String>, file: PathBuf) -> Self {
        Self::new("tokens", vec![file.clone()], move || {
            current.set(tokens::load(admin.as_ref(), Some(&file))?);
            Ok(())
        })
    }

    fn poll(&mut self, is_asked: bool) {
        let contents: Vec<_> = self.files.iter().map(|file| fs::read(file).ok()).collect();
        self.polls_since_failure = self.polls_since_failure.map(|polls| polls + 1);
        if !is_asked && contents == self.contents && self.polls_since_failure < Some(RETRY_POLLS) {
            return;
        }
        self.contents = contents;
        let loaded = (self.load)();
        self.polls_since_failure = loaded.is_err().then_some(0);
        match loaded {
            Ok(()) => tracing::info!("reloaded the {}", self.what),
            Err(error) => tracing::error!("keeping the old {}: {error:#}", self.what),
        }
    }
}

pub async fn follow(mut sources: Vec<Source>, mut hangups: Signal) -> Infallible {
    loop {
        let is_asked = timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
        blocking(|| sources.iter_mut().for_each(|source| source.poll(is_asked)));
        let failing = sources.iter().filter(|source| source.polls_since_failure.is_some());
        FAILING_RELOADS.store(failing.count() as u64, Relaxed);
    }
}
