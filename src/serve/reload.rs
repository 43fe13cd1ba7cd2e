//! Reads a node's certificates, tokens and secrets again: every second, and at once on SIGHUP.

use std::{convert::Infallible, fs, path::PathBuf, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use shardwright_host::{
    blocking,
    net::Tls,
    vitals::{CERTIFICATE_EXPIRY, SETTINGS_PROBLEMS},
};
use tokio::{signal::unix::Signal, time::timeout};

use super::{credentials::Credentials, users::UsersFile};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A node's certificates, and the files that they come from.
pub struct Certificates {
    pub tls: Tls,
    /// The authority, the certificate and its key.
    files: [PathBuf; 3],
    /// What the files held when they were last used.
    contents: [Option<Vec<u8>>; 3],
}

impl Certificates {
    pub fn load(files: [PathBuf; 3]) -> Result<Self> {
        let [ca, certificate, key] = &files;
        let tls = Tls::load(ca, Some((certificate, key)))?;
        CERTIFICATE_EXPIRY.store(tls.expiry().unwrap_or(0), Relaxed);
        Ok(Self { tls, contents: files.each_ref().map(|file| fs::read(file).ok()), files })
    }

    /// For a process that has no other files to follow.
    pub async fn follow(mut self) {
        let mut last_problem = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let problem = self.reload().err().map(|error| format!("keeping the old certificates: {error:#}"));
            problem
                .iter()
                .filter(|&it| last_problem.as_ref() != Some(it))
                .for_each(|it| tracing::error!("{it}"));
            last_problem = problem;
        }
    }

    /// Files that were refused are tried again, because a certificate may not have been valid yet.
    fn reload(&mut self) -> Result<()> {
        let contents = self.files.each_ref().map(|file| fs::read(file).ok());
        if contents != self.contents {
            let [ca, certificate, key] = &self.files;
            self.tls.reload(ca, certificate, key)?;
            self.contents = contents;
            CERTIFICATE_EXPIRY.store(self.tls.expiry().unwrap_or(0), Relaxed);
            tracing::info!("reloaded the certificates");
        }
        Ok(())
    }
}

/// The settings that come from files which may change.
pub struct Files {
    pub certificates: Option<Certificates>,
    pub credentials: Credentials,
    pub users: Option<UsersFile>,
}

impl Files {
    fn reload(&mut self) -> Vec<String> {
        let refused = self.certificates.as_mut().and_then(|it| it.reload().err());
        let refused = refused.map(|error| format!("keeping the old certificates: {error:#}"));
        let users = self.users.as_ref().and_then(|it| it.reload().err());
        let users = users.map(|error| format!("keeping the old users: {error:#}"));
        refused.into_iter().chain(self.credentials.reload()).chain(users).collect()
    }

    pub async fn follow(mut self, mut hangups: Signal) -> Infallible {
        loop {
            let problems = blocking(|| self.reload());
            let before = std::mem::replace(&mut *SETTINGS_PROBLEMS.lock(), problems.clone());
            problems
                .iter()
                .filter(|it| !before.contains(it))
                .for_each(|problem| tracing::error!("{problem}"));
            timeout(POLL_INTERVAL, hangups.recv()).await.ok();
        }
    }
}
