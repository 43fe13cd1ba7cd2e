//! Tests the ledger against a model of groups that obey it, over a network that loses, delays and repeats messages.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_placement::{Change, Config, Group, Name, Shard, plan};
use shardwright_proto::model::Step::{self, Acquire, Drop, Prepare, Release};

use super::{Clock, Entry, Ledger, Rules};

/// An order, or its acknowledgement.
type Message = (Name, Shard, u64, Step);

/// What one group has of one shard.
#[derive(Default, Clone, Copy)]
struct Local {
    obeyed: Option<(u64, Step)>,
    serving: bool,
    /// Its copy, as the number of writes in it.
    copy: Option<u64>,
    released_at: u64,
    /// The epoch that it prepared for, and the copy that it has been sent.
    staged: Option<(u64, Option<u64>)>,
}

struct Model {
    config: Config,
    ledger: Ledger,
    clock: Clock,
    groups: BTreeMap<(Name, Shard), Local>,
    /// For each shard, the writes that were acknowledged and the epoch of the last acquire.
    truth: BTreeMap<Shard, (u64, u64)>,
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

impl Model {
    fn new(shards: u32, durable: bool, max_handoffs: u32) -> Self {
        let config = Config::empty(shards);
        let mut ledger = Ledger::default();
        ledger.set_rules(Rules { durable, max_handoffs, release_timeout_ms: 500, ..Rules::default() });
        Self {
            config,
            ledger,
            clock: Clock { now: 1, counter: 0, is_decided: true },
            groups: BTreeMap::new(),
            truth: BTreeMap::new(),
        }
    }

    fn change(&mut self, change: Change) {
        let Ok(plan) = plan(&self.config, std::slice::from_ref(&change)) else { return };
        if self.ledger.rules.durable && plan.config.group_count() == 0 {
            return;
        }
        self.config = plan.config;
        self.ledger.follow(&plan.delta, &mut self.clock);
        plan.delta
            .joined
            .keys()
            .for_each(|group| self.ledger.update_group(group, |record| record.incarnation = 1));
        self.ledger.advance(&mut self.clock);
    }

    fn join(&mut self, group: &str) {
        self.change(Change::Join(name(group), Group::default()));
    }

    fn put(&mut self, shard: Shard, group: &str) {
        self.change(Change::Move { shard, group: name(group), pin: false });
    }

    fn set_silent(&mut self, group: &Name, silent: bool) {
        if self.ledger.group(group).is_some() {
            self.ledger.update_group(group, |record| record.silent = silent);
            silent.then(|| self.ledger.stop_waiting_for(group, &mut self.clock));
            self.ledger.advance(&mut self.clock);
        }
    }

    fn pending(&self) -> Vec<Message> {
        let orders = self.ledger.groups().flat_map(|(group, _)| self.ledger.orders_of(group, 0));
        orders.map(|(shard, order)| (order.group.clone(), shard, order.epoch, order.step)).collect()
    }

    fn only_order(&self) -> Message {
        let [order] = self.pending().try_into().unwrap();
        order
    }

    /// The group carries out an order, unless it has seen a later one. Tells whether it succeeded.
    fn obey(&mut self, (group, shard, epoch, step): &Message) -> bool {
        let mut local = self.groups.get(&(group.clone(), *shard)).copied().unwrap_or_default();
        if local.obeyed >= Some((*epoch, *step)) {
            return local.obeyed == Some((*epoch, *step));
        }
        local.obeyed = Some((*epoch, *step));
        let (writes, last_epoch) = self.truth.entry(*shard).or_default();
        match step {
            Step::Follow => {}
            Prepare => local.staged = Some((*epoch, None)),
            Release => {
                local.serving = false;
                local.released_at = *epoch;
                let others = self.groups.iter_mut().filter(|((_, other), _)| other == shard);
                others
                    .filter_map(|(_, it)| it.staged.as_mut())
                    .filter(|it| it.0 == *epoch)
                    .for_each(|it| it.1 = local.copy);
            }
            Acquire => {
                let staged =
                    local.staged.take().filter(|staged| staged.0 == *epoch).and_then(|staged| staged.1);
                let copy = staged.or(local.copy).unwrap_or(0);
                assert!(
                    !self.ledger.rules.durable || copy == *writes,
                    "{group} serves shard {shard} without its data"
                );
                assert!(epoch > last_epoch, "the epoch of shard {shard} fell");
                *writes += 1;
                *last_epoch = *epoch;
                local.serving = true;
                local.copy = Some(*writes);
            }
            Drop => (local.staged, local.copy) = (None, local.copy.filter(|_| local.released_at != *epoch)),
        }
        self.groups.insert((group.clone(), *shard), local);
        true
    }

    fn ack(&mut self, (_, shard, epoch, step): &Message, error: Option<&str>) -> bool {
        let accepted = self.ledger.ack(*shard, *epoch, *step, error, &mut self.clock);
        self.ledger.advance(&mut self.clock);
        accepted
    }

    /// Has every group but `dead` carry out its orders until none is left. Returns the orders that were carried out.
    fn run(&mut self, dead: &str) -> Vec<Message> {
        let mut done = Vec::new();
        while let Some(order) = self.pending().into_iter().find(|order| *order.0 != *dead) {
            assert!(self.obey(&order) && self.ack(&order, None));
            self.check();
            done.push(order);
        }
        done
    }

    fn servers(&self, shard: Shard) -> Vec<&str> {
        self.groups
            .iter()
            .filter(|((_, it), local)| *it == shard && local.serving)
            .map(|((group, _), _)| group.as_str())
            .collect()
    }

    fn check(&self) {
        for (&shard, (writes, _)) in self.truth.iter().filter(|(_, (writes, _))| *writes > 0) {
            assert!(self.servers(shard).len() <= 1, "shard {shard} is served by {:?}", self.servers(shard));
            let has_it =
                |((_, it), local): (&(Name, Shard), &Local)| *it == shard && local.copy == Some(*writes);
            assert!(
                !self.ledger.rules.durable || self.groups.iter().any(has_it),
                "shard {shard} has no copy"
            );
        }
    }

    /// A replica that loads the stored rows must be the same as one that applied every command, and find nothing
    /// more to start.
    fn check_reload(&self) {
        let groups = self.ledger.groups().map(|(group, it)| (group.clone(), Some(it.record.clone())));
        let stored = |shard| self.ledger.entry(shard).map(|it| Entry::from_stored(it.to_stored()).unwrap());
        let entries = (0..self.config.shard_count()).map(|shard| (shard, stored(shard)));
        let mut loaded = Ledger::default();
        loaded.absorb(self.ledger.rules, &self.config, groups, entries);
        let mut clock = self.clock;
        loaded.changed_groups.extend(loaded.groups.keys().cloned());
        loaded.advance(&mut clock);
        assert_eq!(loaded, self.ledger);
    }

    fn assert_settled(&self) {
        assert_eq!(self.ledger.unsettled().count(), 0);
        for (shard, target) in (0..).zip(self.config.targets()) {
            assert_eq!(self.servers(shard), Vec::from_iter(target.map(Name::as_str)), "shard {shard}");
        }
    }
}

fn two_groups(shards: u32) -> Model {
    let mut model = Model::new(shards, true, 16);
    model.join("a");
    model.join("b");
    model.run("");
    model
}

#[test]
fn a_repeated_acknowledgement_is_harmless() {
    let mut model = two_groups(1);
    model.put(0, "b");
    let orders = model.run("");
    assert_eq!(orders.iter().map(|order| order.3).collect::<Vec<_>>(), [Prepare, Release, Acquire, Drop]);
    assert!(orders.iter().all(|order| !model.ack(order, None) && !model.ack(order, Some("late"))));
    model.assert_settled();
}

#[test]
fn late_messages_after_a_swap_and_a_return_change_nothing() {
    let mut model = two_groups(2);
    let mut late = Vec::new();
    for (first, second) in [("b", "a"), ("a", "b")] {
        model.put(0, first);
        model.put(1, second);
        late.extend(model.run(""));
    }
    let before = model.ledger.clone();
    for message in &late {
        model.obey(message);
        model.ack(message, None);
        model.check();
    }
    assert_eq!(model.ledger, before);
    model.assert_settled();
}

#[test]
fn a_cancelled_prepares_acknowledgement_does_not_count_for_the_next() {
    let mut model = two_groups(1);
    model.put(0, "b");
    let first = model.only_order();
    model.put(0, "a");
    model.put(0, "b");
    let drop = model.only_order();
    assert!(drop.3 == Drop && model.ack(&drop, None));
    assert!(!model.ack(&first, None));
    assert!(matches!(model.only_order(), (_, _, epoch, Prepare) if epoch > first.2));
}

#[test]
fn a_dead_durable_group_takes_out_only_its_own_shards() {
    let mut model = Model::new(256, true, 2);
    (0..8).for_each(|n| model.join(&format!("g{n}")));
    model.run("");
    let dead = name("g3");
    let its_own: Vec<_> = model.ledger.holdings(&dead).map(|(shard, _)| shard).collect();
    // The first of the four joins before the silence is noticed.
    for newcomer in ["n1", "n2", "n3", "n4"] {
        model.join(newcomer);
        model.run("g3");
        model.set_silent(&dead, true);
        model.run("g3");
    }
    assert_eq!(its_own.len(), 32);
    assert!(model.ledger.unsettled().all(|shard| its_own.contains(&shard)));
    assert!(
        (0..256).filter(|shard| !its_own.contains(shard)).all(|shard| model
            .ledger
            .entry(shard)
            .unwrap()
            .is_served())
    );
}

#[test]
fn hand_offs_start_in_ascending_order_up_to_the_cap() {
    let mut model = Model::new(10, true, 2);
    model.join("a");
    model.run("");
    model.join("b");
    assert_eq!(model.pending().iter().map(|order| order.1).collect::<Vec<_>>(), [5, 6]);
}

#[test]
fn abandoning_a_target_gives_the_shard_back_to_its_frozen_copy() {
    let mut model = two_groups(2);
    model.put(0, "b");
    for _ in [Prepare, Release] {
        let order = model.only_order();
        assert!(model.obey(&order) && model.ack(&order, None));
    }
    let revoked = model.ledger.revoke_all(&name("b"), &mut model.clock);
    assert_eq!((revoked.recovered, revoked.lost), (vec![0], vec![1]));
    assert!(model.obey(&model.only_order()));
    assert_eq!(model.servers(0), ["a"]);
}

#[test]
fn random_interleavings_keep_one_server_and_the_data_and_then_settle() {
    for seed in 0..300 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let durable = seed % 2 == 0;
        let mut model = Model::new(5, durable, rng.random_range(1..4));
        let mut orders = Vec::<Message>::new();
        let mut acks = Vec::<Message>::new();
        let all = ["a", "b", "c"].map(name);
        for step in 0..250 {
            let group = &all[rng.random_range(0..all.len())];
            // Mostly a recent message. None is ever removed, so any may be repeated, and many are never delivered.
            let mut any = |list: &[Message]| {
                list.iter()
                    .rev()
                    .take(if rng.random() { 3 } else { 50 })
                    .nth(rng.random_range(0..6))
                    .or(list.last())
                    .cloned()
            };
            let order = any(&orders);
            let ack = any(&acks);
            match rng.random_range(0..40) {
                0 | 1 => model.join(group),
                2 => model.change(Change::Leave(group.clone())),
                3 | 4 => model.put(rng.random_range(0..5), group),
                5 if durable => model.set_silent(group, rng.random()),
                5 => {
                    // Its lease has ended: the process is gone, with all that was sent to it.
                    model.groups.retain(|(it, _), _| it != group);
                    model.change(Change::Leave(group.clone()));
                    model.ledger.revoke_all(group, &mut model.clock);
                    model.ledger.advance(&mut model.clock);
                    orders.retain(|order| order.0 != *group);
                }
                6 => {
                    model.clock.now += rng.random_range(0..600);
                    model.ledger.advance(&mut model.clock);
                }
                7 => order.iter().for_each(|order| _ = model.ack(order, Some("failed"))),
                8..18 => orders.extend(model.pending().into_iter().filter(|order| order.0 == *group)),
                18..30 => acks.extend(order.filter(|order| model.obey(order))),
                _ => ack.iter().for_each(|ack| _ = model.ack(ack, None)),
            }
            model.check();
            if step % 10 == 0 {
                model.check_reload();
            }
        }
        all.iter().for_each(|group| model.set_silent(group, false));
        for _ in 0..2 {
            model.run("");
            model.clock.now += 60_000;
            model.ledger.advance(&mut model.clock);
        }
        model.run("");
        model.assert_settled();
    }
}
