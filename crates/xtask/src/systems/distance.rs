//! How far the nodes of a system are from each other, and from their disks.

use std::{
    ffi::OsStr,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use shardwright_testkit::{Cluster, free_address};

use crate::source;

const ONE_WAY: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Distance {
    Loopback,
    /// A round trip between two nodes takes 1 ms more, and an fsync 2 ms more.
    AcrossZones,
}

impl Distance {
    /// A command that runs `program` as a node, in `cluster`'s directory.
    pub fn command(self, cluster: &Cluster, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(&program);
        if self == Self::AcrossZones {
            let wrapper = cluster.path("slow_fsync");
            if !wrapper.exists() {
                let code = source("crates/xtask/scripts/slow_fsync.c");
                let built =
                    Command::new("cc").args(["-O", "-pthread", "-o"]).args([&wrapper, &code]).status();
                assert!(built.is_ok_and(|status| status.success()), "cc cannot build {}", code.display());
            }
            command = Command::new(wrapper);
            command.arg(program);
        }
        command.current_dir(cluster.path(""));
        command
    }

    /// The address at which other nodes reach one that listens on `address`.
    pub fn route_to(self, address: &str) -> String {
        if self == Self::Loopback {
            return address.to_owned();
        }
        let (public, private) = (free_address(), address.to_owned());
        let listener = TcpListener::bind(&public).expect("the address is free");
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                // A node that is not up yet is called again.
                let _ =
                    TcpStream::connect(&private).and_then(|far| delay(&near, &far).and(delay(&far, &near)));
            }
        });
        public
    }
}

/// Passes bytes on, each [`ONE_WAY`] after it came. These are threads, because tokio's timers count whole milliseconds.
fn delay(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
    to.set_nodelay(true)?;
    let (line, arrivals) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && line.send((Instant::now() + ONE_WAY, buffer[..count].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let pass_on = |(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        };
        let _ = arrivals.into_iter().try_for_each(pass_on);
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}
