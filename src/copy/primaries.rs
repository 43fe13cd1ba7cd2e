//! The nodes that have one end's keys: checking that they have them all, and listing them.

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::{Context, Result, bail, ensure};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use redis::{Value, aio::MultiplexedConnection, cmd};
use shardwright_placement::keys::{SLOTS, slot_of_key};
use tokio::sync::Mutex;

use super::{
    server::{Facts, Server, facts, is_forbidden, retrying},
    sinks::Blob,
};

pub const SCAN_COUNT: usize = 1000;
/// Beyond these, a database is found only if INFO lists it.
const PROBED_DATABASES: i64 = 256;

pub struct Primaries {
    server: Server,
    pub nodes: Vec<Primary>,
}

pub struct Primary {
    pub address: (String, u16),
    pub slots: Vec<RangeInclusive<u16>>,
    /// It changes whenever a SCAN cursor loses its meaning. Absent if the node does not say.
    run: Option<String>,
}

fn run_of(facts: &Facts) -> Option<String> {
    // Shardwright's cursors outlast restarts and elections.
    facts.get("run_id").or(facts.get("server_name").filter(|name| *name == "shardwright")).cloned()
}

impl Primaries {
    /// Fails if they may lack some of the data.
    pub async fn find(server: &Server) -> Result<Self> {
        let Server { role, name, .. } = server;
        let mut nodes = Vec::new();
        for (address, slots) in slots_by_node(server).await? {
            let mut node = match server.open_node(&address).await {
                Err(_) if slots.is_empty() => continue,
                node => {
                    node.with_context(|| format!("cannot reach {}:{}, of the {role}", address.0, address.1))?
                }
            };
            let facts = facts(&mut node).await?;
            let run = run_of(&facts);
            // Any node of Shardwright's gives its leader's answers.
            if facts.get("role").is_some_and(|it| it != "master") && run.as_deref() != Some("shardwright") {
                let primary = facts.get("master_host").zip(facts.get("master_port"));
                let primary = primary.map(|(host, port)| format!(", {host}:{port}")).unwrap_or_default();
                bail!(
                    "the {role}, {name}, is a replica, and may be behind. Name its primary instead{primary}"
                );
            }
            if server.is_cluster() {
                let nodes: String = cmd("CLUSTER").arg("NODES").query_async(&mut node).await?;
                // Such as [12-<-ID] or [12->-ID].
                let open = nodes.split_whitespace().filter(|word| word.ends_with(']'));
                if let Some((slot, _)) =
                    open.filter_map(|word| word.strip_prefix('[')?.split_once('-')).next()
                {
                    bail!(
                        "slot {slot} of the {role}, {name}, is half moved. Let the move finish, or run `valkey-cli --cluster fix`"
                    );
                }
            }
            nodes.push(Primary { address, slots, run });
        }
        Ok(Self { server: server.clone(), nodes })
    }

    fn runs_by_slots(&self) -> BTreeMap<Vec<(u16, u16)>, Option<String>> {
        let holders = self.nodes.iter().filter(|it| !it.slots.is_empty());
        holders
            .map(|it| (it.slots.iter().map(|range| (*range.start(), *range.end())).collect(), it.run.clone()))
            .collect()
    }

    /// Gives the primaries as they are now.
    async fn with_same_slots(&self) -> Result<Self> {
        let Server { role, name, .. } = &self.server;
        let now = retrying(async || Self::find(&self.server).await).await?;
        let is_same = self.runs_by_slots().keys().eq(now.runs_by_slots().keys());
        ensure!(is_same, "slots moved in the {role}, {name}, so keys may have been missed");
        Ok(now)
    }

    pub async fn check_slots_unchanged(&self) -> Result<()> {
        self.with_same_slots().await.map(drop)
    }

    /// Fails if a scan since they were found may have missed keys.
    pub async fn check_unchanged(&self) -> Result<()> {
        let Server { role, name, .. } = &self.server;
        let is_same = self.runs_by_slots() == self.with_same_slots().await?.runs_by_slots();
        ensure!(is_same, "the {role}, {name}, restarted or failed over, so keys may have been missed");
        Ok(())
    }

    pub async fn key_count(&self) -> Result<u64> {
        let mut total = 0;
        for primary in &self.nodes {
            total +=
                cmd("DBSIZE").query_async::<u64>(&mut self.server.open_node(&primary.address).await?).await?;
        }
        Ok(total)
    }

    /// The databases that have keys, and how many. INFO covers only what a node stores itself, so each is asked too.
    pub async fn databases(&self) -> Result<BTreeMap<i64, u64>> {
        let mut totals = BTreeMap::new();
        for primary in &self.nodes {
            let mut node = self.server.open_node(&primary.address).await?;
            let listed = |(name, counts): (String, String)| {
                let keys = counts.strip_prefix("keys=")?.split(',').next()?;
                Some((name.strip_prefix("db")?.parse().ok()?, keys.parse().ok()?))
            };
            let (Server { role, name, chosen_database, .. }, facts) = (&self.server, facts(&mut node).await?);
            let needs_select = *role == "source" && chosen_database.is_none() && run_of(&facts).is_none();
            let mut counts: BTreeMap<i64, u64> = facts.into_iter().filter_map(listed).collect();
            counts.insert(self.server.database(), cmd("DBSIZE").query_async(&mut node).await?);
            for database in 0..PROBED_DATABASES {
                match cmd("SELECT").arg(database).exec_async(&mut node).await {
                    Err(error) if is_forbidden(&error) && needs_select => bail!(
                        "the user of the source, {name}, may run neither INFO nor SELECT, so its other databases cannot be \
                         found. Allow it one of those, or end its URL with /0 to copy only that database"
                    ),
                    Err(error) if error.code().is_some() => break,
                    selected => selected?,
                }
                counts.insert(database, cmd("DBSIZE").query_async(&mut node).await?);
            }
            counts
                .into_iter()
                .filter(|&(_, keys)| keys > 0)
                .for_each(|(it, keys)| *totals.entry(it).or_default() += keys);
        }
        Ok(totals)
    }

    /// Every key that matches `pattern`, some perhaps twice.
    pub fn scan<'a>(&'a self, pattern: Option<&'a str>) -> impl Stream<Item = Result<Blob>> + 'a {
        stream::iter(&self.nodes).flat_map(move |primary| {
            let page = move |(cursor, node): (Option<u64>, Mutex<Connection>)| async move {
                let Some(cursor) = cursor else { return anyhow::Ok(None) };
                let (next, keys) =
                    retrying(async || self.page(primary, &mut *node.lock().await, cursor, pattern).await)
                        .await?;
                Ok(Some((stream::iter(keys).map(Ok), (Some(next).filter(|&next| next != 0), node))))
            };
            stream::try_unfold((Some(0), Mutex::new(None)), page).try_flatten()
        })
    }

    async fn page(
        &self,
        primary: &Primary,
        node: &mut Connection,
        cursor: u64,
        pattern: Option<&str>,
    ) -> Result<(u64, Vec<Blob>)> {
        let Server { role, name, .. } = &self.server;
        let mut connection = match node.take() {
            Some(connection) => connection,
            None => {
                let mut connection = self.server.open_node(&primary.address).await?;
                let run = run_of(&facts(&mut connection).await?);
                ensure!(
                    run == primary.run && (run.is_some() || cursor == 0),
                    "the {role}, {name}, restarted or failed over, so keys may have been missed"
                );
                connection
            }
        };
        let mut scan = cmd("SCAN");
        scan.arg(cursor).arg("COUNT").arg(SCAN_COUNT).arg(pattern.map(|pattern| ("MATCH", pattern)));
        let (next, keys): (_, Vec<Blob>) = scan.query_async(&mut connection).await?;
        *node = Some(connection);
        let is_foreign = |slot: &u16| !primary.slots.iter().any(|range| range.contains(slot));
        if let Some(slot) = keys.iter().map(|key| slot_of_key(key)).find(is_foreign) {
            let (host, port) = &primary.address;
            bail!(
                "{host}:{port} has keys of slot {slot}, which it does not serve. Run `valkey-cli --cluster fix`"
            );
        }
        Ok((next, keys))
    }
}

/// Absent before the first page, and after a failure.
type Connection = Option<MultiplexedConnection>;

/// Each primary's host and port, with its slots. A server that is not a cluster has them all.
async fn slots_by_node(server: &Server) -> Result<BTreeMap<(String, u16), Vec<RangeInclusive<u16>>>> {
    if !server.is_cluster() {
        return Ok([(server.address(), vec![0..=SLOTS as u16 - 1])].into());
    }
    // An empty host means the one that was asked.
    let address =
        |host: &str, port| (if host.is_empty() { server.address().0 } else { host.to_owned() }, port);
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for range in server.query_node::<Vec<Vec<Value>>>(cmd("CLUSTER").arg("SLOTS")).await? {
        let (first, last, primary): (_, _, Vec<Value>) =
            redis::from_redis_value(Value::Array(range.into_iter().take(3).collect()))?;
        let (host, port): (String, _) =
            redis::from_redis_value(Value::Array(primary.into_iter().take(2).collect()))?;
        nodes.entry(address(&host, port)).or_default().push(first..=last);
    }
    nodes.values_mut().for_each(|slots| slots.sort_by_key(|range| *range.start()));
    let served: usize = nodes.values().flatten().map(|range| range.len()).sum();
    ensure!(
        served == SLOTS as usize,
        "the cluster at {} serves only {served} of its slots; wait until it is whole",
        server.name
    );

    // CLUSTER SLOTS leaves out a primary that is importing its first slot.
    for line in server.query_node::<String>(cmd("CLUSTER").arg("NODES")).await?.lines() {
        let words: Vec<_> = line.split(' ').collect();
        if let [_, place, flags, _, _, _, _, _, slots @ ..] = &words[..]
            && flags.split(',').any(|flag| flag == "master")
            && slots.iter().all(|slot| slot.starts_with('['))
            && let Some((host, port)) = place.split('@').next().and_then(|it| it.rsplit_once(':'))
        {
            nodes.entry(address(host, port.parse()?)).or_default();
        }
    }
    Ok(nodes)
}
