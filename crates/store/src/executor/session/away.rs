//! Batches that leave the executor for a while: to fetch their rows from the disk, to run a slow job, or to wait for room for a reply.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use prost::Message;
use shardwright_host::{Bug, blocking, has_other_threads, off_thread, offload_if_large};
use shardwright_replica::View;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};

use super::Session;
use crate::{
    executor::{
        batch::{Batch, Work},
        claims::Keys,
        result::{Done, Halt},
        run::{Allowance, Basis},
    },
    job::{Access, Job},
};

/// How many slow scripts, and how many other slow jobs, run at once.
const SLOW_SCRIPTS: usize = 4;
const SLOW_COMMANDS: usize = 2;
/// Where there is no other thread, a slow job takes this long, and a millisecond more for each 32 KiB of its request.
const SIMULATED_RUN: Duration = Duration::from_millis(3);
/// A job that needs a larger row from the disk is slow. The cache may not keep that row, and each attempt would read it again.
const LARGE_ROW_BYTES: usize = 1 << 20;

/// Brings back the batch with this number.
pub(super) enum Event {
    /// With the size of its row, if that is known.
    Fetched(u64, usize),
    Ran(u64, Box<(Basis, Result<Done, Halt>)>),
    GotRoom(u64, OwnedSemaphorePermit),
}

impl Session<'_> {
    fn send_away(&mut self, batch: Batch) -> u64 {
        self.last_away += 1;
        self.away.insert(self.last_away, batch);
        self.last_away
    }

    /// The batch's next job needs a row that is not in memory. A read in place lasts for the rest of the turn, because each
    /// call of `blocking` hands the runtime's work to another thread.
    pub(super) fn go_to_disk(
        &mut self,
        batch: Batch,
        row: Option<Bytes>,
        turn_ends: Instant,
    ) -> io::Result<()> {
        if batch.fetches_left == 0 {
            blocking(|| self.run_batch(batch, turn_ends, true))
        } else if batch.has_fetched() && row.as_ref() == Some(&self.last_fetched) {
            blocking(|| self.run_rivals(batch, turn_ends))
        } else {
            self.fetch(batch, row);
            Ok(())
        }
    }

    /// Jobs that each need the row after the last one's, as the pops of a long queue do, fetch in vain: another has moved on
    /// by the time that they are back. So those that are back read the disk in place.
    fn run_rivals(&mut self, first: Batch, turn_ends: Instant) -> io::Result<()> {
        self.run_batch(first, turn_ends, true)?;
        let is_back = |work: &mut Work| matches!(work, Work::Jobs(batch) if batch.has_fetched());
        while self.has_room()
            && !self.claims.has_all()
            && Instant::now() < turn_ends
            && let Some(Work::Jobs(batch)) = self.ready.pop_front_if(is_back)
        {
            self.run_batch(batch, turn_ends, true)?;
        }
        Ok(())
    }

    /// Brings rows into memory on another thread. A lone job gets just the `row` that it lacks, which costs less than a trial
    /// run. The last fetch is such a run of the whole batch. A fault of the disk shows again when the batch runs.
    fn fetch(&mut self, mut batch: Batch, row: Option<Bytes>) {
        // Not on the draft's rows: while those are shared, its next change would copy all the others.
        let (node, rows) = (self.node, self.node.published.latest().rows.clone());
        if let Some(row) = row.filter(|_| batch.rest().len() == 1 && batch.fetches_left > 1) {
            batch.fetches_left -= 1;
            self.last_fetched = row.clone();
            let number = self.send_away(batch);
            let size = move |rows: View, _: &[()]| Ok(rows.get(&row)?.map_or(0, |value| value.len()));
            let fetched = move |size: io::Result<_>| Event::Fetched(number, size.unwrap_or(0));
            return self.events.push(node.replica.read(rows, &[], size).map(fetched).boxed());
        }
        batch.fetches_left = 0;
        let (surroundings, jobs) = (self.surroundings.clone(), batch.rest().to_vec());
        let basis = Basis { rows: rows.clone(), ..self.draft.basis(0) };
        let allowance = Allowance::Quick { work: node.settings.quick_work, may_read_disk: true };
        let try_all = move |rows: View, jobs: &[Job]| {
            let basis = Basis { rows, ..basis.clone() };
            jobs.iter().try_for_each(|job| match basis.run(&surroundings, job, &allowance) {
                Err(Halt::Fault(error)) => Err(error),
                _ => Ok(()),
            })
        };
        let fetched = Event::Fetched(self.send_away(batch), 0);
        self.events
            .push(async move { node.replica.read(rows, &jobs, try_all).map(|_| fetched).await }.boxed());
    }

    /// Its job is given up, and runs again afterwards. So it holds no claim meanwhile, which those who have room may be waiting for.
    pub(super) fn wait_for_reply_room(&mut self, batch: Batch, done: &Done) {
        if batch.has_outcomes() {
            // Nothing would count their memory meanwhile. Its sender submits the rest again.
            return self.hold(batch);
        }
        let (number, room) =
            (self.send_away(batch), self.node.client_memory.replies.take(done.outcome.reply.size()));
        self.events.push(room.map(move |room| Event::GotRoom(number, room)).boxed());
    }

    pub(super) fn mark_slow(&self, batch: &mut Batch) {
        self.node.counters.slow_commands.inc();
        let job = batch.next_job();
        let database = self.draft.state.is_standalone().then_some(job.slot() as u8);
        let killed = (job.access == Access::Script).then(|| self.surroundings.kill_switch.lock().clone());
        // Replicas that run its commands again have to find the rows as it found them.
        batch.mark_slow(database, killed.unwrap_or_default(), self.draft.footing.logs_commands());
    }

    pub(super) fn start_slow(&mut self, mut batch: Batch) -> io::Result<()> {
        let (job, Some(slow)) = (batch.next_job().clone(), &batch.slow) else { return Ok(()) };
        let (claim, allowance) = (slow.claim.clone(), Allowance::Full(slow.killed.clone()));
        let is_script = job.access == Access::Script;
        let is_alike =
            |other: &&Batch| other.is_running && (other.next_job().access == Access::Script) == is_script;
        let has_turn = self.away.values().filter(is_alike).count()
            < if is_script { SLOW_SCRIPTS } else { SLOW_COMMANDS };
        if !has_turn || self.claims.meet(&claim) {
            self.park(batch, &claim);
            return Ok(());
        }
        let (basis, reservation) = self.draft.basis_apart(&job, self.node.seed())?;
        batch.is_running = true;
        let number = self.send_away(batch);
        if !self.draft.footing.logs_commands() {
            self.keep(reservation);
        }
        if job.has_writes() {
            self.claims.begin(number, claim);
        }
        let (surroundings, own) = (self.surroundings.clone(), basis.clone());
        self.events.push(Box::pin(async move {
            let simulated = (!has_other_threads())
                .then(|| SIMULATED_RUN + Duration::from_millis(job.request.encoded_len() as u64 >> 15));
            let result = off_thread(move || own.run(&surroundings, &job, &allowance)).await;
            if let Some(simulated) = simulated {
                sleep(simulated).await;
            }
            Event::Ran(number, Box::new((basis, result.unwrap_or(Err(Halt::NotServed)))))
        }));
        Ok(())
    }

    pub(super) fn take_back(&mut self, event: Event) -> io::Result<()> {
        let (Event::Fetched(number, _) | Event::Ran(number, _) | Event::GotRoom(number, _)) = event;
        let Some(mut batch) = self.away.remove(&number) else { return Ok(()) };
        match event {
            Event::Ran(_, ran) => return self.end_slow(number, batch, *ran),
            Event::GotRoom(_, room) => batch.room = Some(room),
            Event::Fetched(_, bytes) if bytes > LARGE_ROW_BYTES => self.mark_slow(&mut batch),
            Event::Fetched(..) => {}
        }
        self.ready.push_back(Work::Jobs(batch));
        Ok(())
    }

    fn end_slow(
        &mut self,
        number: u64,
        mut batch: Batch,
        ran: (Basis, Result<Done, Halt>),
    ) -> io::Result<()> {
        batch.is_running = false;
        let written = self.claims.end(number);
        self.claims.waiting = Keys::default();
        self.parked.drain(..).rev().for_each(|work| self.ready.push_front(work));
        match ran {
            (_, Err(Halt::Fault(error))) => return Err(error),
            (_, Err(_)) => self.hold(batch),
            // A script may have used keys that a growth has since put in other shards.
            (ref basis, Ok(ref done))
                if basis.state.shards.len() != self.draft.state.shards.len()
                    || self.has_conflict(&batch, done, &written) =>
            {
                self.node.counters.script_conflicts.inc();
                batch.note_conflict(&done.keys);
                self.ready.push_front(Work::Jobs(batch));
            }
            (_, Ok(done)) if !self.find_reply_room(&mut batch, &done) => {
                self.wait_for_reply_room(batch, &done)
            }
            (basis, Ok(mut done)) => {
                offload_if_large(done.bytes, || self.draft.catch_up(batch.next_job(), &basis, &mut done))?;
                self.conclude(&mut batch, done)?;
                self.hold(batch);
            }
        }
        Ok(())
    }

    /// A slow job that changed nothing took effect when it began. Any other takes effect now, so what it saw must still
    /// be so. A key that has expired since counts as changed, because a reader may have seen it gone.
    fn has_conflict(&self, batch: &Batch, done: &Done, written: &Keys) -> bool {
        let copy = self.draft.state.served_copy(batch.next_job().request.slot);
        let is_same = !done.keys.meets(written) && done.earliest_deadline >= self.draft.now;
        let has_changes = !done.changes.is_empty() || done.flushes;
        copy.is_none_or(|(areas, _)| areas != done.areas)
            || (has_changes && !Bug::IgnoreScriptConflict.passes(is_same))
    }
}
