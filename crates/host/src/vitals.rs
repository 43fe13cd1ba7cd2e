//! Figures about the process as a whole, which each node in it exports as metrics.

use std::{fs, sync::atomic::AtomicU64};

use parking_lot::Mutex;

/// Log lines that their destination did not take.
pub static LOST_LOG_LINES: AtomicU64 = AtomicU64::new(0);
/// Connections that came while their port was at its limit.
pub static REFUSED_CONNECTIONS: AtomicU64 = AtomicU64::new(0);
/// What is wrong with the files of certificates, tokens and secrets, in a sentence each.
pub static SETTINGS_PROBLEMS: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// When the certificate in use expires, in Unix seconds. Zero if there is none.
pub static CERTIFICATE_EXPIRY: AtomicU64 = AtomicU64::new(0);

/// The memory that the process has in RAM, and the most that it has had, in bytes. Only Linux says.
pub fn resident_bytes() -> Option<[u64; 2]> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let bytes = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse::<u64>().ok())
    };
    Some([bytes("VmRSS:")? << 10, bytes("VmHWM:")? << 10])
}

/// The CPU time that the process has used in its own code and in the kernel, in seconds. Only Linux says.
pub fn cpu_seconds() -> Option<[f64; 2]> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let mut ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).map(str::parse::<f64>);
    let mut seconds = || Some(ticks.next()?.ok()? / rustix::param::clock_ticks_per_second() as f64);
    Some([seconds()?, seconds()?])
}
