//! What a change does: only what differs, and one line of totals.

use std::collections::BTreeMap;

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use shardwright_client::{Config, Delta, Event, LoadChange, Name};
use shardwright_placement::some_of;

use super::{
    namer::Namer,
    tables::labels_of,
    text::{count, or_dash, plain, table, time},
};

#[derive(Default)]
struct Line {
    takes: Vec<u32>,
    gives: usize,
    /// How many more shards it is a standby of, and how many copies it makes.
    standbys: isize,
    copies: usize,
    notes: Vec<String>,
}

/// A line for each group that `delta` touches, with its number of shards before and after.
pub fn groups(before: &Config, delta: &Delta) -> Vec<String> {
    let mut lines = BTreeMap::<&Name, Line>::new();
    for step in &delta.moves {
        step.to.iter().for_each(|to| lines.entry(to).or_default().takes.push(step.shard));
        step.from.iter().for_each(|from| lines.entry(from).or_default().gives += 1);
    }
    for change in &delta.standbys {
        change
            .to
            .iter()
            .filter(|it| !change.from.contains(it))
            .for_each(|to| lines.entry(to).or_default().standbys += 1);
        change
            .from
            .iter()
            .filter(|it| !change.to.contains(it))
            .for_each(|it| lines.entry(it).or_default().standbys -= 1);
    }
    if has_copies(before, delta) {
        delta.copies_made().for_each(|(_, group)| lines.entry(group).or_default().copies += 1);
    }
    for name in
        delta.joined.keys().chain(&delta.left).chain(delta.growth.iter().flat_map(|_| before.groups.keys()))
    {
        lines.entry(name).or_default();
    }
    for (name, group) in &delta.updated {
        let notes = &mut lines.entry(name).or_default().notes;
        let old = before.groups.get(name).unwrap_or(group);
        notes.extend(
            (old.weight != group.weight).then(|| format!("weight {} -> {}", old.weight, group.weight)),
        );
        notes.extend(
            (old.servers != group.servers).then(|| format!("servers {}", plain(&group.servers.join(",")))),
        );
        let zones = [old, group].map(|it| or_dash(it.zone.as_ref()));
        notes.extend((old.zone != group.zone).then(|| format!("zone {}", zones.join(" -> "))));
        notes.extend((old.labels != group.labels).then(|| {
            format!("labels {}", or_dash(Some(labels_of(group)).filter(|it| !it.is_empty()).as_ref()))
        }));
        notes.extend((old.away != group.away).then(|| if group.away { "away" } else { "back" }.to_owned()));
    }
    let mut followed = BTreeMap::<&Name, isize>::new();
    before.standbys.iter().flatten().for_each(|name| *followed.entry(name).or_default() += 1);
    let mut held = BTreeMap::<&Name, usize>::new();
    before.shards.iter().flatten().for_each(|name| *held.entry(name).or_default() += 1);

    let name_width = lines.keys().map(|name| name.len()).max().unwrap_or(0);
    let counts = |name: &Name, line: &Line| {
        let old = held.get(name).copied().unwrap_or(0);
        // Moves are counted by the larger number of shards.
        let (from, to) = delta.growth.map_or((1, 1), |it| (it.from as usize, it.to as usize));
        (old, (old * from.max(to) / from + line.takes.len()).saturating_sub(line.gives) * to / from.max(to))
    };
    let most = lines.iter().map(|(name, line)| counts(name, line)).map(|(old, new)| old.max(new)).max();
    let width = most.unwrap_or(0).to_string().len();
    let render = |(&name, line): (&&Name, &Line)| {
        let (sign, style) = match () {
            () if delta.joined.contains_key(name) => ('+', AnsiColor::Green.on_default()),
            () if delta.left.binary_search(name).is_ok() => ('-', AnsiColor::Red.on_default()),
            () if delta.updated.contains_key(name) => ('~', AnsiColor::Yellow.on_default()),
            () => (' ', Style::new()),
        };
        let takes = (!line.takes.is_empty()).then(|| format!("takes {}", Namer::of(delta).some(&line.takes)));
        let was = followed.get(name).copied().unwrap_or(0);
        let standbys = (line.standbys != 0).then(|| format!("standby of {was} -> {}", was + line.standbys));
        let copies = (line.copies > 0).then(|| format!("makes {}", copies(line.copies)));
        let notes = line.notes.iter().cloned().chain(takes).chain(standbys).chain(copies).join("; ");
        let (old, new) = counts(name, line);
        format!("  {style}{sign} {name:name_width$}{style:#}   {old:>width$} -> {new:<width$}   {notes}")
            .trim_end()
            .to_owned()
    };
    lines.iter().map(render).chain(remarks(delta).map(|note| format!("    {note}"))).collect()
}

/// What changed about shards, other than where they are.
fn remarks(delta: &Delta) -> impl Iterator<Item = String> {
    let pins =
        [("pins", &delta.pinned), ("unpins", &delta.unpinned)].into_iter().filter(|(_, it)| !it.is_empty());
    let names =
        [("adds", &delta.added), ("removes", &delta.removed)].into_iter().filter(|(_, it)| !it.is_empty());
    let growth = delta.growth.map(|it| format!("{} -> {} shards", it.from, it.to));
    let rules = delta
        .rules
        .iter()
        .map(|(name, rule)| format!("rule {name} on {} {rule}", plain(&some_of(rule.shards.iter()))));
    (growth.into_iter().chain(rules))
        .chain(delta.removed_rules.iter().map(|name| format!("removes rule {name}")))
        .chain(names.map(|(verb, names)| format!("{verb} {}", some_of(names.values()))))
        .chain(pins.map(|(verb, shards)| format!("{verb} {}", Namer::of(delta).some(shards))))
        .chain(
            delta.standby_count.map(|number| format!("{} for each shard", count(number as usize, "standby"))),
        )
}

fn has_copies(before: &Config, delta: &Delta) -> bool {
    before.standby_count > 0 || delta.standby_count.is_some()
}

fn copies(number: usize) -> String {
    if number == 1 { "1 copy".to_owned() } else { format!("{number} copies") }
}

pub fn totals(before: &Config, delta: &Delta, fewest: bool) -> String {
    let shards = before.names.as_ref().map_or(before.shards.len(), |names| names.iter().flatten().count());
    let shards = delta.growth.map_or(shards, |it| it.from.max(it.to) as usize);
    let fewest = if fewest { ", the fewest possible" } else { "" };
    let made = delta.copies_made().count();
    match delta.moves.len() {
        0 if delta.standbys.is_empty()
            && let Some(growth) = delta.growth.filter(|it| it.to > it.from) =>
        {
            format!("Each shard becomes {}, and no key changes group.", growth.factor())
        }
        moves if has_copies(before, delta) => {
            let made = match made {
                0 => "No copy is made".to_owned(),
                1 => format!("1 copy is made{fewest}"),
                _ => format!("{made} copies are made{fewest}"),
            };
            format!("{made}; the primary changes for {moves} of {}.", count(shards, "shard"))
        }
        0 => "No shard moves.".to_owned(),
        moves => format!(
            "{moves} of {} {}{fewest}.",
            count(shards, "shard"),
            if moves == 1 { "moves" } else { "move" }
        ),
    }
}

/// Where added shards went, and which were removed.
pub fn names(delta: &Delta) -> Vec<String> {
    let mut added = BTreeMap::<_, Vec<_>>::new();
    for (shard, name) in &delta.added {
        let step = delta.moves.binary_search_by_key(shard, |step| step.shard).ok();
        added.entry(step.and_then(|step| delta.moves[step].to.as_ref())).or_default().push(name);
    }
    let place =
        |group: Option<&Name>| group.map_or("with no group yet".to_owned(), |group| format!("on {group}"));
    let lines =
        added.into_iter().map(|(group, names)| format!("  + {} {}", some_of(names.iter()), place(group)));
    let removed = (!delta.removed.is_empty()).then(|| format!("  - {}", some_of(delta.removed.values())));
    let totals =
        [(delta.added.len(), "added"), (delta.removed.len(), "removed")].into_iter().filter(|it| it.0 > 0);
    let totals =
        totals.map(|(number, verb)| format!("{} {verb}; no other shard moves.", count(number, "shard")));
    lines.chain(removed).chain(totals).collect()
}

pub fn loads(loads: &BTreeMap<Name, LoadChange>) -> Option<String> {
    let row = |(group, load): (&Name, &LoadChange)| {
        [group.to_string(), load.before.to_string(), load.after.to_string()]
    };
    (!loads.is_empty()).then(|| table(["GROUP", "LOAD BEFORE", "LOAD AFTER"], loads.iter().map(row)))
}

/// A delta in a few words.
pub fn summary(delta: &Delta) -> String {
    let lists: [(&str, Vec<_>); 3] = [
        ("join", delta.joined.keys().collect()),
        ("leave", delta.left.iter().collect()),
        ("update", delta.updated.keys().collect()),
    ];
    let groups =
        lists.into_iter().filter(|(_, names)| !names.is_empty()).map(|(verb, names)| match names.len() {
            ..=4 => {
                format!("{verb} {}", names.iter().join(" "))
            }
            many => format!("{verb} {many} groups"),
        });
    let moves = match &delta.moves[..] {
        [] => None,
        [one] => Some(format!(
            "shard {}: {} -> {}",
            Namer::of(delta).one(one.shard),
            or_dash(one.from.as_ref()),
            or_dash(one.to.as_ref())
        )),
        many => Some(count(many.len(), "move")),
    };
    let standbys = match &delta.standbys[..] {
        [] => None,
        [one] => Some(format!("standbys of {}: {}", Namer::of(delta).one(one.shard), some_of(one.to.iter()))),
        _ => Some(format!("{} made", copies(delta.copies_made().count()))),
    };
    groups.chain(moves).chain(standbys).chain(remarks(delta)).join("; ")
}

pub fn event_row(event: &Event) -> [String; 5] {
    [
        event.version.to_string(),
        time(event.unix_millis),
        event.actor.clone(),
        summary(&event.delta),
        event.reason.clone(),
    ]
}
