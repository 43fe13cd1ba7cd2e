//! Applies batches of changes to the target, each exactly once.
//!
//! On a single server a batch is one transaction, which also writes the batch's number into the marker. After a broken
//! connection, the marker tells whether it was applied, and an older one that the target has lost data. In a cluster
//! each slot's changes are one transaction, and a broken connection leaves the copy [`InDoubt`].

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::{Cmd, ServerError, Value, cmd};
use shardwright_placement::keys::slot_of_key;
use shardwright_redis::commands::{args::word, table};
use tokio::time::{Instant, sleep};

use super::{
    MARKER,
    changes::{Batch, Change, command},
    lanes::Lanes,
    report::{Report, shown},
    server::{Server, is_passing, retrying},
};

const PATIENCE: Duration = Duration::from_secs(45);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// After these errors a transaction has not run, and may later.
const PASSING: [&str; 6] = ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "LOADING", "MASTERDOWN"];

#[derive(Debug, thiserror::Error)]
#[error("{0}, so the target has to be loaded afresh")]
pub struct InDoubt(pub String);

pub struct Applier<'a> {
    target: &'a Server,
    report: &'a Report,
    /// What the marker holds, before the number of the last batch.
    marker: String,
    batches: u64,
    /// What the marker held after the last write that is known to be applied.
    confirmed: String,
    /// The target must leave expiry to the source.
    imports: bool,
    lanes: Option<Lanes>,
}

/// What became of a transaction.
enum Fate {
    Applied,
    NotApplied(String),
    Unknown(String),
}

impl Change {
    fn name(&self) -> String {
        word(&self.args[0])
    }

    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        table::find(&self.args[0]).into_iter().flat_map(|spec| spec.keys.of(&self.args)).map(|key| &key[..])
    }

    fn refusal(&self, why: impl ToString) -> anyhow::Error {
        let key = self.keys().next().map(|key| format!(" on key \"{}\"", shown(key))).unwrap_or_default();
        anyhow!("the target cannot apply {}{key}: {}", shown(&self.args[0]).to_uppercase(), why.to_string())
    }
}

fn error_of(reply: &Value) -> Option<&ServerError> {
    if let Value::ServerError(error) = reply { Some(error) } else { None }
}

impl<'a> Applier<'a> {
    pub fn new(target: &'a Server, report: &'a Report, marker: String, imports: bool) -> Self {
        Self { target, report, confirmed: marker.clone(), marker, batches: 0, imports, lanes: None }
    }

    pub async fn lanes(&mut self) -> Result<&Lanes> {
        let lanes = match self.lanes.take() {
            Some(lanes) => lanes,
            None => {
                let lanes = Lanes::open(self.target).await?;
                if self.imports {
                    let needs =
                        "--follow needs a target with import-mode: Shardwright, or Valkey 8.1 or later";
                    lanes.tell_all(cmd("CONFIG").arg(("SET", "import-mode", "yes"))).await.context(needs)?;
                    lanes.tell_all(cmd("CLIENT").arg(("IMPORT-SOURCE", "ON"))).await.context(needs)?;
                }
                lanes
            }
        };
        Ok(self.lanes.insert(lanes))
    }

    /// Sends a command that is safe to repeat to every primary.
    pub async fn tell_all(&mut self, command: &Cmd) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match async { self.lanes().await?.tell_all(command).await }.await {
                Err(error) if is_passing(&error) && Instant::now() < deadline => self.lanes = None,
                done => return done,
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Empties the target's one database, or with `all` every one.
    pub async fn flush(&mut self, all: bool) -> Result<()> {
        self.tell_all(&cmd(if all { "FLUSHALL" } else { "FLUSHDB" })).await?;
        self.confirmed.clone_from(&self.marker);
        retrying(async || Ok(self.target.query(cmd("SET").arg(MARKER).arg(&self.marker)).await?)).await
    }

    /// Leaves the target as any other server.
    pub async fn finish(mut self) -> Result<()> {
        self.stop_importing().await?;
        let found = retrying(async || Ok(self.target.query(cmd("GET").arg(MARKER)).await?)).await?;
        self.is_last_batch_applied(&found)?;
        retrying(async || Ok(self.target.query(cmd("DEL").arg(MARKER)).await?)).await
    }

    fn numbered_marker(&self) -> String {
        format!("{} {}", self.marker, self.batches)
    }

    /// `found` is the target's marker. Fails unless the target still has all the batches before the last.
    fn is_last_batch_applied(&self, found: &Value) -> Result<bool> {
        match found {
            Value::BulkString(it) if *it == self.numbered_marker().as_bytes() => Ok(true),
            Value::BulkString(it) if *it == self.confirmed.as_bytes() => Ok(false),
            Value::BulkString(it) if !it.starts_with(self.marker.as_bytes()) => {
                bail!("another copy has begun to write to the target; stop it, and run this again")
            }
            // Starting over would empty the target, which by now may have keys that are not this copy's.
            _ => bail!(
                "the target has lost keys, or its key {MARKER} was deleted. To replace all that it has, add --mirror"
            ),
        }
    }

    pub async fn stop_importing(&mut self) -> Result<()> {
        match std::mem::take(&mut self.imports) {
            true => self.tell_all(cmd("CONFIG").arg(("SET", "import-mode", "no"))).await,
            false => Ok(()),
        }
    }

    pub async fn apply(&mut self, batch: &Batch) -> Result<()> {
        let mut run = Vec::new();
        for unit in &batch.units {
            // No transaction can hold these, and no change to a key depends on them.
            let is_apart = |change: &&Change| ["function", "script"].contains(&&*change.name());
            for change in unit.iter().filter(is_apart) {
                self.change_functions(change).await?;
            }
            let unit: Vec<_> = unit.iter().filter(|it| !is_apart(it)).collect();
            match unit[..] {
                // By itself it takes one step, however many keys there are.
                [only]
                    if only.name() == "flushall"
                        || (only.name() == "flushdb" && only.database == self.target.database()) =>
                {
                    self.apply_run(std::mem::take(&mut run), batch).await?;
                    self.flush(only.name() == "flushall").await?;
                }
                [] => {}
                _ => run.push(unit),
            }
        }
        self.apply_run(run, batch).await?;
        self.report.copied(batch.keys, if batch.position.is_none() { batch.bytes as u64 } else { 0 });
        Ok(())
    }

    /// Each primary of a source sends these, and a broken connection can repeat them, so a repeat must do no harm.
    async fn change_functions(&mut self, change: &Change) -> Result<()> {
        let subcommand = change.args.get(1).map(|it| word(it)).unwrap_or_default();
        let repeatable = match (change.name().as_str(), subcommand.as_str(), &change.args[..]) {
            ("function", "load", [_, _, code]) => cmd("FUNCTION").arg(("LOAD", "REPLACE", &code[..])).take(),
            ("function", "restore", [_, _, payload, policy @ ..])
                if policy.iter().all(|it| word(it) == "append") =>
            {
                cmd("FUNCTION").arg(("RESTORE", &payload[..], "REPLACE")).take()
            }
            _ => command(&change.args),
        };
        self.tell_all(&repeatable).await.map_err(|error| change.refusal(format!("{error:#}")))
    }

    async fn apply_run(&mut self, units: Vec<Vec<&Change>>, batch: &Batch) -> Result<()> {
        let mut transactions = BTreeMap::<u16, Vec<&Change>>::new();
        for unit in units {
            let slot = if self.target.is_cluster() { slot_of(&unit)? } else { 0 };
            transactions.entry(slot).or_default().extend(unit);
        }
        self.batches += 1;
        let (mut left, deadline) =
            (transactions.into_values().collect::<Vec<_>>(), Instant::now() + PATIENCE);
        let writes_marker = !left.is_empty() && !self.target.is_cluster();
        while !left.is_empty() {
            let (mut fates, mut cause) =
                (self.attempt(&left, batch.position.is_none()).await?.into_iter(), String::new());
            for transaction in std::mem::take(&mut left) {
                match fates.next() {
                    Some(Fate::Unknown(why)) if self.target.is_cluster() => bail!(InDoubt(why)),
                    Some(Fate::NotApplied(why) | Fate::Unknown(why)) => {
                        cause = why;
                        left.push(transaction);
                    }
                    _ => {}
                }
            }
            if !left.is_empty() {
                ensure!(
                    Instant::now() < deadline,
                    "the target has taken no writes for {PATIENCE:?}: {cause}"
                );
                self.lanes = None;
                sleep(RETRY_PAUSE).await;
            }
        }
        if writes_marker {
            self.confirmed = self.numbered_marker();
        }
        Ok(())
    }

    async fn attempt(&mut self, transactions: &[Vec<&Change>], is_snapshot: bool) -> Result<Vec<Fate>> {
        let all = |fate: fn(String) -> Fate, why: String| {
            Ok(transactions.iter().map(|_| fate(why.clone())).collect())
        };
        let (target, report, marker) = (self.target, self.report, self.numbered_marker());
        if let Err(error) = self.lanes().await {
            return all(Fate::NotApplied, format!("{error:#}"));
        }
        if !target.is_cluster() {
            // An earlier attempt may still be on its way. The watch lets only one of the two be applied.
            let asking = vec![cmd("WATCH").arg(MARKER).take(), cmd("GET").arg(MARKER).take()];
            match self.lanes().await?.ask([(&[][..], asking)]).await {
                Ok(replies) if replies[0].iter().all(|it| error_of(it).is_none()) => {
                    if self.is_last_batch_applied(&replies[0][1])? {
                        self.lanes = None;
                        return Ok(vec![Fate::Applied]);
                    }
                }
                other => return all(Fate::NotApplied, format!("{other:?}")),
            }
        }
        let steps: Vec<_> = transactions.iter().map(|changes| steps(target, changes, &marker)).collect();
        let (changes, commands): (Vec<Vec<_>>, Vec<Vec<_>>) =
            steps.into_iter().map(|it| it.into_iter().unzip()).unzip();
        let keys = transactions
            .iter()
            .map(|it| it.iter().find_map(|change| change.keys().next()).unwrap_or_default());
        match self.lanes().await?.ask(keys.zip(commands)).await {
            Ok(replies) => changes
                .iter()
                .zip(replies)
                .map(|(it, replies)| judge(it, replies, is_snapshot.then_some(report)))
                .collect(),
            Err(error) => all(Fate::Unknown, format!("a connection to the target broke ({error})")),
        }
    }
}

fn slot_of(unit: &[&Change]) -> Result<u16> {
    let mut slot = None;
    for change in unit {
        if change.database != 0 || change.keys().next().is_none() {
            return Err(
                change.refusal("a cluster has only database 0, and takes only known commands on keys")
            );
        }
        if change.keys().any(|key| *slot.get_or_insert(slot_of_key(key)) != slot_of_key(key)) {
            return Err(
                change.refusal("it, or its transaction, has keys of several slots. Use a standalone store")
            );
        }
    }
    Ok(slot.unwrap_or(0))
}

/// The commands from MULTI to EXEC, each with the change that it is, if it is one.
fn steps<'a>(target: &Server, changes: &[&'a Change], marker: &str) -> Vec<(Option<&'a Change>, Cmd)> {
    let (mut steps, mut database) = (vec![(None, cmd("MULTI"))], target.database());
    // It must not go to another database with a SWAPDB.
    steps.extend((!target.is_cluster()).then(|| (None, cmd("DEL").arg(MARKER).take())));
    for &change in changes {
        if std::mem::replace(&mut database, change.database) != change.database {
            steps.push((Some(change), cmd("SELECT").arg(database).take()));
        }
        steps.push((Some(change), command(&change.args)));
    }
    if !target.is_cluster() {
        steps.extend(
            [cmd("SELECT").arg(target.database()).take(), cmd("SET").arg(MARKER).arg(marker).take()]
                .map(|it| (None, it)),
        );
    }
    steps.push((None, cmd("EXEC")));
    steps
}

/// Fails if the target refused a change for good. `report` is given for the changes of a snapshot.
fn judge(changes: &[Option<&Change>], mut replies: Vec<Value>, report: Option<&Report>) -> Result<Fate> {
    let refusal = |change: &Option<&Change>, error: &ServerError| {
        let error = format!("{} {}", error.code(), error.details().unwrap_or_default());
        change.map_or_else(|| anyhow!("the target refused a transaction: {error}"), |it| it.refusal(&error))
    };
    if let Some((change, error)) =
        changes.iter().zip(&replies).find_map(|(change, reply)| Some((change, error_of(reply)?)))
    {
        return match error.code() {
            "UNKNOWN" => Ok(Fate::Unknown("the target did not confirm a write".to_owned())),
            code if PASSING.contains(&code) => Ok(Fate::NotApplied(code.to_owned())),
            _ => Err(refusal(change, error)),
        };
    }
    let Some(Value::Array(results)) = replies.pop() else {
        return Ok(Fate::NotApplied("its marker was changed".to_owned()));
    };
    for (change, result) in changes[1..].iter().zip(&results) {
        error_of(result).map_or(Ok(()), |error| Err(refusal(change, error)))?;
        if let (Some(change), Some(report)) = (change, report.filter(|_| *result == Value::Array(Vec::new())))
        {
            let (key, id) =
                (shown(&change.args[1]), change.args.get(5).map(|id| shown(id)).unwrap_or_default());
            report.warn(&format!(
                "stream \"{key}\": entry {id} was pending although it had been deleted, and no longer is"
            ));
        }
    }
    Ok(Fate::Applied)
}
