//! A simulated process.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};
use shardwright_host::{Channel, Host, Platform};
use tokio::task::AbortHandle;

use crate::{network::Link, world::World};

pub struct Process {
    pub name: String,
    world: World,
    life: Mutex<Life>,
    clock_offset_ms: AtomicI64,
}

#[derive(Default)]
struct Life {
    dead: bool,
    /// While it is paused, the tasks that are waiting to run.
    paused: Option<Vec<Waker>>,
    tasks: Vec<AbortHandle>,
}

impl Process {
    pub fn new(world: &World, name: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            world: world.clone(),
            life: Mutex::default(),
            clock_offset_ms: 0.into(),
        })
    }

    pub fn host(self: &Arc<Self>) -> Host {
        Host::new(self.clone())
    }

    pub fn is_dead(&self) -> bool {
        self.life.lock().dead
    }

    /// Kills the process: none of its tasks is polled again.
    pub fn kill(&self) {
        let life = std::mem::replace(&mut *self.life.lock(), Life { dead: true, ..Life::default() });
        life.tasks.iter().for_each(AbortHandle::abort);
    }

    pub fn pause(&self) {
        self.life.lock().paused.get_or_insert_default();
    }

    /// Ends a pause. The tasks wake in random order, so a request may be handled before a timer that was due long ago.
    pub fn resume(&self) {
        let mut waiting = self.life.lock().paused.take().unwrap_or_default();
        waiting.shuffle(&mut SmallRng::seed_from_u64(self.random()));
        waiting.into_iter().for_each(Waker::wake);
    }

    /// Steps its wall clock, either way.
    pub fn step_clock(&self, millis: i64) {
        self.clock_offset_ms.fetch_add(millis, Ordering::Relaxed);
    }

    fn link(&self, address: &str) -> Link {
        Link { world: self.world.clone(), from: self.name.clone(), address: address.to_owned() }
    }
}

#[async_trait]
impl Platform for Process {
    fn unix_millis(&self) -> u64 {
        self.world.unix_millis().saturating_add_signed(self.clock_offset_ms.load(Ordering::Relaxed))
    }

    fn uptime(&self) -> Duration {
        self.world.now()
    }

    fn random(&self) -> u64 {
        self.world.pick(0..=u64::MAX)
    }

    fn channel(&self, address: &str) -> Channel {
        Channel::new(self.link(address))
    }

    async fn call_peer(&self, address: &str, head: Bytes, tail: Bytes) -> io::Result<Bytes> {
        self.link(address).call_peer([head, tail].concat().into()).await
    }

    fn poll_running(&self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut *self.life.lock() {
            Life { dead: true, .. } => Poll::Pending,
            Life { paused: None, .. } => Poll::Ready(()),
            Life { paused: Some(waiting), .. } => {
                waiting.push(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn track(&self, task: AbortHandle) {
        let tasks = &mut self.life.lock().tasks;
        if tasks.len() == tasks.capacity() {
            tasks.retain(|task| !task.is_finished());
            tasks.reserve(tasks.len());
        }
        tasks.push(task);
    }
}
