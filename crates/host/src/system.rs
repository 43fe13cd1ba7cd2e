//! The real platform.

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use rustix::{
    process::{Resource, getrlimit},
    time::{ClockId, clock_gettime},
};
use sysinfo::ProcessesToUpdate;

use crate::{
    channel::Channel,
    net::{Http2, PeerPool, Security},
    platform::{Host, Platform},
};

#[cfg(target_os = "linux")]
const COUNTS_SUSPEND: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const COUNTS_SUSPEND: ClockId = ClockId::Monotonic;

/// How many files and sockets this process may have open.
pub fn open_file_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// The memory that this process may use: the machine's, or less under a control group or a resource limit.
pub fn memory_limit() -> Option<u64> {
    let (mut system, own) = (sysinfo::System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes(ProcessesToUpdate::Some(&[own]), false);
    let group = system.process(own)?.cgroup_limits().map(|limits| limits.total_memory);
    let limits = [group, getrlimit(Resource::As).current, getrlimit(Resource::Data).current];
    Some(limits.into_iter().flatten().fold(system.total_memory(), u64::min))
}

/// The operating system's clocks and TCP.
pub struct System {
    security: Security,
    peers: Arc<PeerPool>,
}

impl System {
    pub fn host(security: Security) -> Host {
        Host::new(Arc::new(Self { peers: PeerPool::new(security.clone()), security }))
    }
}

#[async_trait]
impl Platform for System {
    fn unix_millis(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
    }

    fn uptime(&self) -> Duration {
        let now = clock_gettime(COUNTS_SUSPEND);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    }

    fn random(&self) -> u64 {
        rand::random()
    }

    fn channel(&self, address: &str) -> Channel {
        Channel::new(Http2::new(address, self.security.clone()))
    }

    async fn call_peer(&self, address: &str, head: Bytes, tail: Bytes) -> io::Result<Bytes> {
        self.peers.call(address, head.chain(tail)).await
    }
}
