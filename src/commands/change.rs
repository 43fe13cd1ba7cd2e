//! Makes or previews one change, shows it, and waits for it.

use std::{collections::BTreeSet, env};

use anyhow::Result;
use itertools::Itertools;
use shardwright_client::{Batch, Health, Name, Outcome};
use shardwright_placement::some_of;

use super::{context::Context, wait};
use crate::{
    args::ChangeFlags,
    render::{
        self, changes,
        text::{count, plain},
    },
};

/// A batch, with what the CLI needs to describe it and to wait for it.
pub struct Intent {
    batch: Batch,
    /// Whether the planner chooses the moves.
    balances: bool,
    /// Whether it only adds or removes shards, and so is described without reading the whole map.
    names: bool,
    /// The groups that must hold nothing before `--wait` returns.
    empties: Vec<Name>,
}

impl Intent {
    pub fn balancing(batch: Batch) -> Self {
        Self { batch, balances: true, names: false, empties: Vec::new() }
    }

    pub fn exact(batch: Batch) -> Self {
        Self { balances: false, ..Self::balancing(batch) }
    }

    pub fn naming(batch: Batch) -> Self {
        Self { names: true, ..Self::exact(batch) }
    }

    pub fn emptying(self, groups: impl IntoIterator<Item = Name>) -> Self {
        Self { empties: groups.into_iter().collect(), ..self }
    }

    pub async fn run(self, cx: &Context<'_>, flags: ChangeFlags) -> Result<()> {
        let batch = flags.if_version.into_iter().fold(self.batch.clone().strict(), Batch::if_version);
        let batch = flags.if_generation.into_iter().fold(batch, Batch::if_generation);
        let batch = flags.reason.into_iter().fold(batch, Batch::reason);
        let outcome = if flags.dry_run { cx.map.plan(batch).await? } else { cx.map.apply(batch).await? };
        match cx.global.json {
            true => cx.show(&outcome, |_| String::new()),
            false => render::print(&describe(cx, &outcome, &self, flags.dry_run).await),
        }
        outcome.warnings.iter().for_each(|warning| render::warn(warning));
        warn_of_unregistered_groups(cx, &outcome).await;
        if flags.wait && !flags.dry_run {
            // A repeated change moves nothing, but the shards that it moved the first time may still be on their way. So a
            // repeat waits for the whole map.
            let moved = outcome.delta.moves.iter().map(|step| step.shard);
            let moved = BTreeSet::from_iter(moved.chain(outcome.delta.standbys.iter().map(|it| it.shard)));
            let moved = Vec::from_iter(moved);
            let is_repeat = !outcome.changed && self.empties.is_empty();
            let waits_for_all = is_repeat || outcome.delta.growth.is_some();
            let status = wait::until_settled(cx, (!waits_for_all).then_some(&moved), &self.empties).await?;
            if !cx.global.json {
                let names: Vec<_> = self.empties.iter().map(Name::as_str).collect();
                let safe = if names.is_empty() {
                    String::new()
                } else {
                    format!(" It is safe to stop {}.", names.join(", "))
                };
                render::print(&match status.unsettled.len() {
                    0 => format!("Settled.{safe}"),
                    others => {
                        format!(
                            "Done, though `status` shows {} on the way.{safe}",
                            count(others, "other shard")
                        )
                    }
                });
            }
        }
        Ok(())
    }
}

/// A group may be joined before it is started, but more often its name was mistyped.
async fn warn_of_unregistered_groups(cx: &Context<'_>, outcome: &Outcome) {
    let bare: Vec<_> = outcome.delta.joined.iter().filter(|(_, group)| group.servers.is_empty()).collect();
    if bare.is_empty() {
        return;
    }
    let Ok(status) = cx.map.status().await else { return };
    let running: Vec<_> =
        status.groups.iter().filter(|it| it.health != Health::Unattached).map(|it| &it.name).collect();
    for (name, _) in bare.into_iter().filter(|(name, _)| !running.is_empty() && !running.contains(name)) {
        let known = some_of(running.iter());
        render::warn(&format!(
            "no process has registered as {name} (these have: {known}). If it is a typo, `leave` it"
        ));
    }
}

async fn describe(cx: &Context<'_>, outcome: &Outcome, intent: &Intent, dry_run: bool) -> String {
    let map = cx.map.name();
    let version = outcome.version;
    let ignored = match intent.names {
        true => some_of(outcome.ignored.iter()),
        false => outcome.ignored.iter().join(", "),
    };
    let ignored = (!outcome.ignored.is_empty()).then(|| format!("Already as asked: {ignored}."));
    if !outcome.changed {
        return [format!("Nothing to do: map {map} stays at version {version}.")]
            .into_iter()
            .chain(ignored)
            .chain(changes::loads(&outcome.loads))
            .join("\n");
    }
    // The change has been made, so failing to read the old config must not look like failure.
    let before = if intent.names { None } else { cx.map.query_version(version - 1).await.ok() };
    let base = before.as_ref().map_or(version - 1, |config| config.version);
    let mut lines =
        vec![format!("{} {map}, version {base} -> {version}", if dry_run { "Plan for map" } else { "Map" })];
    match before {
        Some(before) => {
            lines.extend(changes::groups(&before, &outcome.delta));
            lines.push(changes::totals(&before, &outcome.delta, intent.balances && outcome.loads.is_empty()));
        }
        None if intent.names => lines.extend(changes::names(&outcome.delta)),
        None => lines.push(changes::summary(&outcome.delta)),
    }
    lines.extend(changes::loads(&outcome.loads));
    lines.extend(ignored);
    let arguments = env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    lines.extend(
        dry_run.then(|| format!("Apply with: {}", plain(&applying_command(arguments.collect(), base)))),
    );
    lines.join("\n")
}

/// Rewrites the typed dry run or `plan` as the command that makes exactly the change that it showed.
fn applying_command(typed: Vec<String>, version: u64) -> String {
    const LEFT_OUT: [&str; 2] = ["--if-version", "--token"];
    let mut is_plan = !typed.iter().any(|word| word == "--dry-run");
    let mut words = vec!["shardwright".to_owned()];
    let mut typed = typed.into_iter().peekable();
    while let Some(word) = typed.next_if(|word| word != "--") {
        match word.split_once('=') {
            _ if word == "--dry-run" => {}
            _ if LEFT_OUT.contains(&word.as_str()) => drop(typed.next()),
            Some((flag, _)) if LEFT_OUT.contains(&flag) => {}
            _ if is_plan && word == "plan" && words.last().is_none_or(|flag| flag != "--map") => {
                is_plan = false;
                words.push("apply".to_owned());
            }
            _ => words.push(word),
        }
    }
    words.extend(["--if-version".to_owned(), version.to_string()].into_iter().chain(typed));
    let is_bare = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "=,:./_-".contains(c))
    };
    let quote = |word: String| {
        if is_bare(&word) { word } else { shlex::try_quote(&word).unwrap_or_default().into_owned() }
    };
    words.into_iter().map(quote).join(" ")
}

#[cfg(test)]
mod tests {
    use super::applying_command;

    #[test]
    fn the_suggested_command_is_safe_to_paste() {
        let suggest =
            |typed: &[&str]| applying_command(typed.iter().map(|word| word.to_string()).collect(), 7);
        assert_eq!(
            suggest(&[
                "--token",
                "s3cret",
                "join",
                "a=h:1,h:2",
                "--dry-run",
                "--if-version=3",
                "--reason",
                "$(boom) now"
            ]),
            "shardwright join a=h:1,h:2 --reason '$(boom) now' --if-version 7"
        );
        assert_eq!(
            suggest(&["--map", "plan", "plan", "plan"]),
            "shardwright --map plan apply plan --if-version 7"
        );
    }
}
