use std::{cell::RefCell, thread::sleep, time::Duration};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_rows::{Changes, Direction, Rows};
use tempfile::TempDir;

use super::*;
use crate::disk::{Directory, Disk, Ingest, MemoryRows, Usage};

fn all(rows: &dyn Rows) -> Vec<Row> {
    rows.scan(&[0], &[u8::MAX]).map(Result::unwrap).collect()
}

fn key(prefix: u8, number: u32) -> Bytes {
    [&[prefix][..], &number.to_be_bytes()].concat().into()
}

fn noise(bytes: usize) -> Option<Bytes> {
    thread_local!(static RNG: RefCell<SmallRng> = SmallRng::seed_from_u64(1).into());
    let mut value = vec![0; bytes];
    RNG.with_borrow_mut(|rng| rng.fill(&mut value[..]));
    Some(value.into())
}

fn write(files: &StateFiles, rows: impl Iterator<Item = (Bytes, Option<Bytes>)>) {
    files.current().commit(&Changes { rows: rows.collect(), ..Changes::default() }).unwrap();
    files.current().sync().unwrap();
}

fn usage(files: &StateFiles) -> Usage {
    files.current().usage(|_| 0)
}

fn table_files(folder: &TempDir) -> Vec<PathBuf> {
    let tables = fs::read_dir(folder.path().join("1/keyspaces/1/tables")).unwrap();
    tables.map(|entry| entry.unwrap().path()).collect()
}

fn bytes_on_disk(folder: &TempDir) -> u64 {
    table_files(folder).iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    assert!((0..6000).any(|_| holds() || (sleep(Duration::from_millis(20)), false).1), "never: {what}");
}

#[test]
fn views_never_change_and_a_crash_leaves_whole_commits_since_the_last_sync() {
    for seed in 0..4 {
        let folder = TempDir::new().unwrap();
        let mut rng = SmallRng::seed_from_u64(seed);
        let open = || StateFiles::open(folder.path(), 256 << 10).unwrap();
        let mut files = open();
        let mut model = MemoryRows::default();
        let mut held = Vec::new();
        let mut unsynced = vec![model.clone()];
        for step in 0..600u32 {
            // Keys move on with the steps, so that the ranges behind them can be dropped for good.
            let any_key = |rng: &mut SmallRng| key(rng.random_range(1..3), rng.random_range(0..step + 200));
            let live_key = |rng: &mut SmallRng| key(rng.random_range(1..3), step + rng.random_range(0..200));
            let value = Bytes::from(step.to_string());
            let rows = (0..8).map(|_| (live_key(&mut rng), rng.random_bool(0.7).then(|| value.clone())));
            let mut changes = Changes { rows: rows.collect(), ..Changes::default() };
            if rng.random_bool(0.02) {
                let prefix = rng.random_range(1..3);
                changes
                    .dropped
                    .insert(key(prefix, step.saturating_sub(rng.random_range(0..300)))..key(prefix, step));
            }
            files.current().commit(&changes).unwrap();
            model.apply(&changes);
            unsynced.push(model.clone());
            held.push((files.current().view(), model.clone()));
            held.retain(|_| rng.random_bool(0.8));
            for (view, expected) in &held {
                let [start, end] = [any_key(&mut rng), any_key(&mut rng)];
                assert_eq!(view.get(&start).unwrap(), expected.get(&start).unwrap());
                for direction in [Direction::Forward, Direction::Backward] {
                    let first = |rows: &dyn Rows| {
                        rows.scan_in(direction, &start, &end).take(12).map(Result::unwrap).collect::<Vec<_>>()
                    };
                    assert_eq!(first(&**view), first(expected), "seed {seed}, step {step}");
                }
            }
            if step % 170 == 0 {
                files.current().sync().unwrap();
                unsynced = vec![model.clone()];
            } else if step % 190 == 0 {
                drop((files, std::mem::take(&mut held)));
                files = open();
                let found = all(&*files.current().view());
                model = unsynced.into_iter().find(|state| all(state) == found).expect("a state that was");
                unsynced = vec![model.clone()];
            }
        }
    }
}

#[test]
fn new_keys_need_no_read_after_a_restart_or_much_churn_and_no_stored_key_is_taken_for_new() {
    let folder = TempDir::new().unwrap();
    // The filter is full at 16,384 keys, and a scan of these takes two steps.
    let open = || StateFiles::open(folder.path(), 256 << 10).unwrap();
    let stored = || (0..5000).map(|number| key(1, number));
    let check = |files: &StateFiles| {
        let view = files.current().view();
        let is_known = |number: &u32| view.get_from_memory(&key(9, *number)) == Some(None);
        eventually("most new keys are known to be new", || (0..1000).filter(is_known).count() > 900);
        assert!(stored().all(|key| view.get(&key).unwrap().is_some()));
    };
    write(&open(), stored().map(|key| (key, noise(1))));
    let files = open();
    check(&files);
    files.current().set_idle(true);
    for numbers in (0..40).map(|round| round * 1000..(round + 1) * 1000) {
        write(&files, numbers.clone().map(|number| (key(2, number), noise(1))));
        write(&files, numbers.map(|number| (key(2, number), None)));
    }
    check(&files);
}

#[test]
fn a_row_is_recent_only_until_it_is_flushed_even_if_it_is_cached() {
    let folder = TempDir::new().unwrap();
    let (files, value) = (StateFiles::open(folder.path(), 8 << 20).unwrap(), noise(9));
    let seen = || {
        let view = Arc::new(Changes::default()).over(files.current().view());
        (view.get_from_memory(&key(1, 1)).flatten(), view.get_if_recent(&key(1, 1)).flatten())
    };
    files
        .current()
        .commit(&Changes { rows: [(key(1, 1), value.clone())].into(), ..Changes::default() })
        .unwrap();
    assert_eq!(seen(), (value.clone(), value.clone()));
    files.current().sync().unwrap();
    assert_eq!(seen(), (value, None));
}

#[test]
fn an_ingest_needs_its_guards_and_outlives_a_crash_but_not_a_snapshot() {
    let folder = TempDir::new().unwrap();
    let open = || StateFiles::open(folder.path(), 64 << 20).unwrap();
    let row = |prefix, number, value: &'static str| (key(prefix, number), Bytes::from(value));
    let ingest = |files: &StateFiles, id, guard, value| {
        let rows = (0..3).map(|number| row(2, number, value)).collect();
        files.current().ingest(Ingest { id, rows, guards: vec![row(1, 0, guard)], is_gentle: true }).unwrap()
    };
    let value_of = |files: &StateFiles, number| files.current().view().get(&key(2, number)).unwrap();
    let files = open();
    eventually("the filter is in use", || files.current().view().get_from_memory(&key(2, 0)).is_some());
    assert!(ingest(&files, 1, "", "first"));
    assert_eq!(value_of(&files, 0).unwrap(), "first");
    assert!(ingest(&files, 2, "", "second"));
    assert_eq!(value_of(&files, 0).unwrap(), "second");
    files.current().commit(&[row(1, 0, "moved"), row(2, 1, "newer")].into_iter().collect()).unwrap();
    assert!(!ingest(&files, 3, "", "late"));
    files.current().sync().unwrap();
    assert_eq!(value_of(&files, 1).unwrap(), "newer");

    drop(files);
    let receipts = folder.path().join("1/ingests");
    fs::write(&receipts, [fs::read(&receipts).unwrap(), vec![7; 3]].concat()).unwrap();
    assert!(ingest(&open(), 4, "moved", "third"));
    let files = open();
    assert_eq!([1, 2, 3, 4].map(|id| files.current().has_ingested(id)), [true, true, false, true]);
    assert_eq!(value_of(&files, 2).unwrap(), "third");
    files.clone().stage().unwrap().install().unwrap();
    assert!(!files.current().has_ingested(4));
}

#[test]
fn the_rows_of_an_ingest_whose_receipt_failed_can_be_deleted() {
    let folder = TempDir::new().unwrap();
    let files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    fs::create_dir(folder.path().join("1/ingests")).unwrap();
    let ingest = Ingest { id: 1, rows: vec![(key(1, 0), "x".into())], guards: Vec::new(), is_gentle: false };
    assert!(files.current().ingest(ingest).is_err() && !files.current().has_ingested(1));
    write(&files, [(key(1, 0), None)].into_iter());
    assert_eq!(all(&*files.current().view()), []);
}

#[test]
fn an_ingest_takes_none_of_the_reserve() {
    for (reserve, has_room) in [(0, true), (1 << 60, false)] {
        let folder = TempDir::new().unwrap();
        let disk = Directory::open(folder.path(), 1 << 20, 8 << 20).unwrap().with_reserve(Some(reserve));
        let ingest =
            Ingest { id: 1, rows: vec![(key(1, 0), "x".into())], guards: Vec::new(), is_gentle: false };
        assert_eq!((disk.ingest(ingest).unwrap(), disk.has_ingested(1)), (has_room, has_room));
    }
}

#[test]
fn a_dropped_range_leaves_the_disk_once_no_view_reads_it() {
    let folder = TempDir::new().unwrap();
    let mut files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    write(&files, (0..2000).map(|number| (key(2, number), noise(4000))).chain([(key(1, 0), noise(9))]));
    write(&files, (0..2000).map(|number| (key(3, number), noise(4000))));
    let before = files.current().view();

    let mut changes = Changes::default();
    changes.dropped.insert(key(2, 1)..key(4, 0));
    files.current().commit(&changes).unwrap();
    files.current().sync().unwrap();
    eventually("a whole table is removed", || usage(&files).state_bytes < 9 << 20);
    assert_eq!(all(&*before).len(), 4001);

    drop((before, files));
    files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    let latest = files.current().view();
    files.current().set_idle(true);
    eventually("the rest is merged away", || bytes_on_disk(&folder) < 100 << 10);
    assert_eq!(all(&*latest).into_iter().map(|(key, _)| key).collect::<Vec<_>>(), [key(1, 0), key(2, 0)]);
}

#[test]
fn a_commit_keeps_no_part_of_its_message() {
    let folder = TempDir::new().unwrap();
    let files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    write(&files, (0..100).map(|number| (key(2, number), noise(1))));
    let message = Bytes::from(vec![1, 2, 3]);
    let mut changes: Changes = [(message.slice(..1), message.clone())].into_iter().collect();
    changes.dropped.insert(message.slice(1..2)..message.slice(2..));
    files.current().commit(&changes).unwrap();
    drop(changes);
    assert!(message.is_unique());
    files.current().sync().unwrap();
    assert!(message.is_unique());
}

#[test]
fn dropped_rows_count_as_garbage_whether_they_are_few_or_most() {
    const ROWS: u32 = 5000;
    for dropped in [ROWS / 10, ROWS / 2, ROWS - 50] {
        let folder = TempDir::new().unwrap();
        let files = StateFiles::open(folder.path(), 256 << 20).unwrap();
        // Each run has the first row, so no table lies wholly within the range.
        for part in [0..ROWS / 2, ROWS / 2..ROWS] {
            write(&files, part.map(|number| (key(2, number), noise(4000))).chain([(key(1, 0), noise(1))]));
        }
        let mut changes = Changes::default();
        changes.dropped.insert(key(2, 0)..key(2, dropped));
        files.current().commit(&changes).unwrap();
        files.current().sync().unwrap();
        eventually("they are counted", || usage(&files).garbage_bytes > 0);
        let share = usage(&files).garbage_bytes as f64 / f64::from(dropped * 4000);
        assert!((1.0..1.05).contains(&share), "{dropped}: {share}");
    }
}

#[test]
fn a_busy_node_forgets_the_dropped_ranges_whose_rows_are_gone_and_no_others() {
    const ROUNDS: u32 = 80;
    let folder = TempDir::new().unwrap();
    let open = || StateFiles::open(folder.path(), 64 << 20).unwrap();
    let mut files = open();
    // Twenty ranges of a hundred rows, with one live row after each.
    let ranges = |round| (20 * round..20 * (round + 1)).map(|it| 101 * it..101 * it + 100);
    for round in 0..ROUNDS {
        let numbers = ranges(round).flat_map(|range| range.start..=range.end);
        // Each run has the first live row too. A merge moves runs that do not overlap as they are, with their dropped rows.
        write(&files, numbers.chain([100]).map(|number| (key(1, number), noise(1))));
        eventually("merges keep up", || usage(&files).unmerged_runs < tables::RUNS_PER_MERGE.into());
        let mut changes = Changes::default();
        changes.dropped.extend(ranges(round).map(|range| key(1, range.start)..key(1, range.end)));
        files.current().commit(&changes).unwrap();
        files.current().sync().unwrap();
    }
    let live: Vec<_> = (0..ROUNDS).flat_map(ranges).map(|range| key(1, range.end)).collect();
    for _ in 0..2 {
        eventually("most markers are retired", || files.current().marker_count() < live.len() / 2);
        assert!(all(&*files.current().view()).into_iter().map(|(key, _)| key).eq(live.clone()));
        assert_eq!(files.current().view().get(&key(1, 0)).unwrap(), None);
        drop(files);
        files = open();
    }
}

#[test]
fn an_idle_node_merges_away_tombstones_and_overwritten_rows() {
    let folder = TempDir::new().unwrap();
    let files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    write(&files, (0..20_000).map(|number| (key(1, number), noise(8))));
    write(&files, (1..30_000).map(|number| (key(1, number), None)));
    assert_eq!(usage(&files).tombstones, 19_999, "only rows that are on the disk need one");
    files.current().set_idle(true);
    eventually("no tombstone is left", || usage(&files).tombstones == 0);
    assert_eq!(all(&*files.current().view()).len(), 1);

    for _ in 0..3 {
        write(&files, (0..1000).map(|number| (key(2, number), noise(4000))));
    }
    eventually("one copy is left", || bytes_on_disk(&folder) < 5 << 20);
}

#[test]
fn damage_that_only_a_merge_meets_is_a_fault_that_names_the_file() {
    let folder = TempDir::new().unwrap();
    let files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    write(&files, (0..100).map(|number| (key(1, 2 * number), noise(4000))));
    let [table] = &table_files(&folder)[..] else { panic!("one flush makes one table") };
    let mut content = fs::read(table).unwrap();
    content[200_000] ^= 1;
    fs::write(table, content).unwrap();

    let commit = || {
        let rows = [(key(1, 0), noise(1)), (key(1, 300), noise(1))].into();
        files.current().commit(&Changes { rows, ..Changes::default() }).and_then(|()| files.current().sync())
    };
    eventually("commits fail", || commit().is_err());
    let advice = files.fault().unwrap().to_string();
    assert!(advice.contains(&format!("{} is damaged", table.display())), "{advice}");
    assert!(advice.contains("member replace"), "{advice}");
}

#[test]
fn any_file_that_is_cut_short_or_missing_is_called_damage() {
    for name in ["current", "1/keyspaces/1/current", "1/keyspaces/1/v1", "1/keyspaces/1/tables/0"] {
        for is_missing in [false, name != "current"] {
            let folder = TempDir::new().unwrap();
            let files = StateFiles::open(folder.path(), 64 << 20).unwrap();
            write(&files, (0..100).map(|number| (key(1, number), noise(100))));
            drop(files);
            let newest = fs::read(folder.path().join("1/keyspaces/1/current")).unwrap()[0];
            let file = folder.path().join(name.replace("v1", &format!("v{newest}")));
            let content = fs::read(&file).unwrap();
            fs::write(&file, &content[..content.len() / 4]).unwrap();
            if is_missing {
                fs::remove_file(&file).unwrap();
            }
            let opened =
                StateFiles::open(folder.path(), 64 << 20).and_then(|it| it.fault().map_or(Ok(()), Err));
            assert!(
                matches!(opened, Err(Fault::Damaged(_) | Fault::DamagedState(_))),
                "{name}, {is_missing}: {opened:?}"
            );
        }
    }
}

#[test]
fn written_rows_fill_the_cache_of_the_tables_in_use_and_not_that_of_a_snapshot() {
    let folder = TempDir::new().unwrap();
    let files = StateFiles::open(folder.path(), 64 << 20).unwrap();
    let rows = || (0..100).map(|number| (key(1, number), Bytes::from("value")));
    let mut staged = files.clone().stage().unwrap();
    staged.add(rows().collect()).unwrap();
    staged.install().unwrap();
    assert_eq!(usage(&files).cached_bytes, 0);
    write(&files, rows().map(|(key, value)| (key, Some(value))));
    assert!(usage(&files).cached_bytes > 0);
}
