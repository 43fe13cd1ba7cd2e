//! The one server that serves all of a worker's shards: whether it is up, and the hooks that tell it of each order.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::http::StatusCode;
use futures::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;
use serde_json::{Value, json};
use shardwright_client::{BoxError, Follow, Growth, Order, Step, Worker};
use shardwright_proxy::{CallError, Caller, PrivatePath, Unacquired};
use tokio::{
    net::TcpStream,
    sync::{RwLock, watch},
    time::{sleep, timeout},
};

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(50);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Upstream {
    pub caller: Caller,
    pub hooks: Option<PrivatePath>,
    health: Option<String>,
    /// In a leased map, a shard may be taken from an upstream that is down. The proxy keeps that from serving it again.
    is_leased: bool,
    /// Why it is down, if it is. The proxy reads the flag.
    outage: watch::Sender<Option<String>>,
    pub is_up: Arc<AtomicBool>,
    pub unacquired: Unacquired,
    told: Mutex<Told>,
    /// No hook that gives or takes a shard runs while an upstream that is back is told what it has missed.
    catching_up: RwLock<()>,
    /// Held while an unacquired shard is tried again, or has an order. It is taken before `catching_up`.
    retrying: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Told {
    /// The latest acquire or follow of each shard that it should have.
    shards: BTreeMap<u32, Value>,
    /// The releases and drops that were acknowledged for it while it was down.
    missed: Vec<Value>,
    /// It is another process than the one that was told.
    has_restarted: bool,
}

impl Upstream {
    pub fn new(caller: Caller, hooks: Option<PrivatePath>, health: Option<String>, is_leased: bool) -> Self {
        let outage = watch::Sender::new(Some("the upstream has not started".to_owned()));
        let (is_up, unacquired, told, catching_up, retrying) = Default::default();
        Self { caller, hooks, health, is_leased, outage, is_up, unacquired, told, catching_up, retrying }
    }

    pub fn outage(&self) -> Option<String> {
        self.outage.borrow().clone()
    }

    fn set_outage(&self, outage: Option<String>) {
        self.is_up.store(outage.is_none(), Relaxed);
        match (self.outage.send_replace(outage.clone()), outage) {
            (None, Some(outage)) => tracing::warn!("{outage}"),
            (Some(_), None) => tracing::info!("the upstream at {} is up", self.caller.upstream),
            _ => {}
        }
    }

    pub fn has_died(&self, outage: String) {
        self.told.lock().has_restarted = true;
        self.set_outage(Some(outage));
    }

    async fn post(&self, order: &Value) -> Result<(), String> {
        let Some(hooks) = &self.hooks else { return Ok(()) };
        let path = format!("{hooks}/{}", order["step"].as_str().unwrap_or_default());
        match self
            .caller
            .call(&path, Some(order.to_string()))
            .await
            .map_err(|error| format!("POST {path}: {error}"))?
        {
            (status, _) if status.is_success() || status == StatusCode::NOT_FOUND => Ok(()),
            (status, body) if body.is_empty() => Err(format!("POST {path} gave {status}")),
            (_, body) => Err(body),
        }
    }

    /// The outer error says why the upstream is down.
    async fn post_while_up(&self, order: &Value) -> Result<Result<(), String>, String> {
        let mut outage = self.outage.subscribe();
        tokio::select! {
            biased;
            Ok(outage) = outage.wait_for(Option::is_some) => Err(outage.clone().unwrap_or_default()),
            posted = self.post(order) => Ok(posted),
        }
    }

    pub async fn carry_out(&self, order: &Order) -> Result<(), BoxError> {
        let json = serde_json::to_value(order)?;
        if order.step == Step::Prepare {
            return Ok(self.post_while_up(&json).await??);
        }
        let is_unacquired = self.unacquired.read().contains_key(&order.shard);
        let _turn = OptionFuture::from(is_unacquired.then(|| self.retrying.lock())).await;
        if order.step != Step::Acquire {
            // Even if the hook fails: after a lost lease the shard goes anyway, and otherwise it is granted again.
            self.told.lock().shards.remove(&order.shard);
            return self.take_away(None, json).await;
        }
        let _lock = self.catching_up.read().await;
        self.post_while_up(&json).await??;
        self.told.lock().shards.insert(order.shard, json);
        self.unacquired.write().remove(&order.shard);
        Ok(())
    }

    /// Posts what ends a shard. An upstream that is down hears of it when it is back.
    async fn take_away(&self, shard: Option<u32>, json: Value) -> Result<(), BoxError> {
        let _lock = self.catching_up.read().await;
        let posted = self.post_while_up(&json).await;
        let mut told = self.told.lock();
        match posted {
            Err(_) if self.is_leased || self.hooks.is_none() => told.missed.push(json),
            posted => posted??,
        }
        shard.map(|shard| told.shards.remove(&shard));
        Ok(())
    }

    /// Releases every parent first, so an upstream that ignores growth still never has a parent beside a child.
    pub async fn grow(&self, Growth { from, to }: Growth) -> Result<(), BoxError> {
        let _turn = self.retrying.lock().await;
        let parents = self.told.lock().shards.clone();
        let releases = parents.into_iter().map(|(shard, acquire)| {
            let (group, epoch) = (&acquire["group"], &acquire["epoch"]);
            let release = json!({
                "group": group, "shard": shard, "epoch": epoch, "step": "release", "peer": null, "servers": [],
                "held_epoch": epoch, "shards": from,
            });
            self.take_away(Some(shard), release)
        });
        try_join_all(releases).await?;
        self.take_away(None, json!({ "step": "grow", "from": from, "to": to })).await
    }

    pub async fn follow(
        &self,
        group: &str,
        Follow { shard, name, epoch, primary, servers, shards, parent, .. }: &Follow,
    ) -> Result<(), BoxError> {
        let mut order = json!({
            "group": group, "shard": shard, "epoch": epoch, "step": "follow", "peer": primary, "servers": servers, "held_epoch": null,
        });
        name.iter().for_each(|name| order["name"] = json!(name));
        shards.iter().for_each(|shards| order["shards"] = json!(shards));
        parent.iter().for_each(|parent| order["parent"] = json!(parent));
        self.post_while_up(&order).await??;
        self.told.lock().shards.insert(*shard, order);
        Ok(())
    }

    pub fn unfollow(&self, shard: u32) {
        self.told.lock().shards.remove(&shard);
    }

    async fn probe(&self) -> Result<(), String> {
        let upstream = &self.caller.upstream;
        let asking = async {
            match &self.health {
                Some(path) => self.caller.call(path, None).await.map(|(status, _)| status),
                None => TcpStream::connect(&*upstream.address)
                    .await
                    .map(|_| StatusCode::OK)
                    .map_err(CallError::NotSent),
            }
        };
        let cause = match timeout(PROBE_TIMEOUT, asking).await {
            Ok(Ok(status)) if status.is_success() => return Ok(()),
            Ok(Ok(status)) => format!("--health gave {status}"),
            Ok(Err(CallError::NotSent(error))) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                let outage = self.outage().filter(|it| it.contains("command ended"));
                self.has_died(outage.unwrap_or(format!("the upstream at {upstream} is down: {error}")));
                return Err(self.outage().unwrap_or_default());
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {PROBE_TIMEOUT:?}"),
        };
        Err(format!("the upstream at {upstream} is down: {cause}"))
    }

    pub async fn until_up(&self) {
        for probes in 1_u64.. {
            match self.probe().await {
                Ok(()) => break,
                Err(outage) if probes % 200 == 40 => tracing::warn!("waiting to attach: {outage}"),
                Err(_) => {}
            }
            sleep(PROBE_INTERVAL_WHILE_DOWN).await;
        }
        self.told.lock().has_restarted = false;
        self.set_outage(None);
    }

    /// Tells an upstream that is back of the shards that it has lost and, if it has restarted, of those that it has.
    async fn catch_up(&self) -> Result<(), String> {
        let _lock = self.catching_up.write().await;
        let missed = self.told.lock().missed.clone();
        for order in &missed {
            self.post_in_time(order).await?;
        }
        {
            let mut told = self.told.lock();
            told.missed.clear();
            if std::mem::take(&mut told.has_restarted) {
                *self.unacquired.write() = told.shards.keys().map(|&shard| (shard, String::new())).collect();
            }
        }
        for shard in self.unacquired_shards() {
            self.acquire_again(shard).await;
        }
        if self.told.lock().has_restarted {
            return Err(self.outage().unwrap_or_default());
        }
        self.set_outage(None);
        Ok(())
    }

    fn unacquired_shards(&self) -> Vec<u32> {
        self.unacquired.read().keys().copied().collect()
    }

    /// A shard whose hook fails keeps no other from being served.
    async fn acquire_again(&self, shard: u32) {
        let is_due =
            |order: &&Value| order["step"] == "acquire" && self.unacquired.read().contains_key(&shard);
        let order = self.told.lock().shards.get(&shard).filter(is_due).cloned();
        match OptionFuture::from(order.as_ref().map(|order| self.post_in_time(order))).await {
            Some(Err(error)) => self.unacquired.write().insert(shard, error),
            _ => self.unacquired.write().remove(&shard),
        };
    }

    async fn keep_acquiring(&self, worker: &Worker) -> Infallible {
        let mut outage = self.outage.subscribe();
        loop {
            sleep(PROBE_INTERVAL).await;
            for shard in self.unacquired_shards() {
                let _locks = (self.retrying.lock().await, self.catching_up.read().await);
                tokio::select! {
                    biased;
                    _ = outage.wait_for(Option::is_some) => break,
                    () = self.acquire_again(shard) => match self.unacquired.read().get(&shard) {
                        Some(failure) => worker.report_failure(shard, failure),
                        None => worker.clear_failure(shard),
                    },
                }
            }
        }
    }

    async fn post_in_time(&self, order: &Value) -> Result<(), String> {
        timeout(CATCH_UP_TIMEOUT, self.post(order)).await.map_err(|_| "a hook took too long")?
    }

    /// Makes the worker's shards fail for as long as the upstream is down, or has not acquired them again.
    pub async fn watch(&self, worker: &Worker) -> Infallible {
        tokio::select! {
            never = self.keep_probing(worker) => never,
            never = self.keep_acquiring(worker) => never,
        }
    }

    async fn keep_probing(&self, worker: &Worker) -> Infallible {
        let mut has_just_failed = false;
        loop {
            let was_down = self.outage().is_some();
            let probed = match self.probe().await {
                Ok(()) if was_down => self.catch_up().await,
                probed => probed,
            };
            // One slow answer is no reason to stop serving.
            if let Some(outage) = probed.as_ref().err().filter(|_| has_just_failed || was_down) {
                self.set_outage(Some(outage.clone()));
            }
            has_just_failed = probed.is_err();
            let outage = self.outage();
            for (&shard, order) in self.told.lock().shards.iter().filter(|_| was_down || outage.is_some()) {
                match outage.as_ref().or(self.unacquired.read().get(&shard)) {
                    Some(failure) => worker.report_failure(shard, failure),
                    // A standby goes on failing until it has followed again.
                    None if order["step"] == "acquire" => worker.clear_failure(shard),
                    None => {}
                }
            }
            match outage {
                Some(_) => sleep(PROBE_INTERVAL_WHILE_DOWN).await,
                None => drop(timeout(PROBE_INTERVAL, self.outage.subscribe().changed()).await),
            }
        }
    }
}
