//! Finds processes in `/proc`, so that one which has left its process group is stopped too. Elsewhere than on Linux it
//! finds none.
//!
//! Each child is a *subreaper*: its orphaned descendants become its own children, so they stay in its tree. When the child
//! itself exits, they become the watchdog's. So any child of the watchdog that it did not start is left over from a
//! command that has ended.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    rc::Rc,
    time::Duration,
};

use rustix::{
    param::clock_ticks_per_second,
    process::{Pid, Signal, getpid, kill_process},
};
use tokio::time::{Instant, sleep};

/// However many children are stopping, `/proc` is read at most this often.
const SCAN_INTERVAL: Duration = Duration::from_millis(5);

fn all_processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// The fields of a process's `stat` file from its parent's id on.
fn stat(process: Pid) -> Option<Vec<i64>> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    // The program's name comes before this, in brackets, and may hold anything.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    Some(
        String::from_utf8_lossy(after_name)
            .split_whitespace()
            .skip(1)
            .map_while(|it| it.parse().ok())
            .collect(),
    )
}

/// Whether none of a process's threads runs: each has stopped, or ended.
pub fn is_stopped(process: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let state = |stat: Vec<u8>| stat.rsplit(|&byte| byte == b')').next()?.get(1).copied();
    threads
        .filter_map(|thread| state(fs::read(thread.path().join("stat")).ok()?))
        .all(|it| b"TtZX".contains(&it))
}

fn parent_of(process: Pid) -> Option<Pid> {
    Pid::from_raw((*stat(process)?.first()?).try_into().ok()?)
}

/// The CPU time that each of `children` has used, with all its descendants, those that have exited too.
pub fn cpu_millis(children: &BTreeMap<u32, Pid>) -> BTreeMap<u32, u64> {
    let tree = Tree::scan();
    // User and system time, its own and then that of the children that it has waited for.
    let ticks = |process| Some(stat(process)?.get(10..14)?.iter().sum::<i64>().unsigned_abs());
    let total = |&child: &Pid| tree.with_descendants(vec![child]).into_iter().filter_map(ticks).sum::<u64>();
    children.iter().map(|(&shard, child)| (shard, total(child) * 1000 / clock_ticks_per_second())).collect()
}

/// Kills the processes that were started with `variable` in their environment. Tells whether there were any.
pub fn kill_all_with(variable: &str) -> bool {
    let has_it = |process: &Pid| {
        let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        *process != getpid() && environment.split(|&byte| byte == 0).any(|it| it == variable.as_bytes())
    };
    all_processes().filter(has_it).filter(|&process| kill_process(process, Signal::KILL).is_ok()).count() > 0
}

/// Each process's children, at one moment.
pub struct Tree(HashMap<Pid, Vec<Pid>>);

thread_local! {
    static LAST_SCAN: RefCell<Option<(Instant, Rc<Tree>)>> = const { RefCell::new(None) };
    static STARTED: RefCell<BTreeSet<i32>> = const { RefCell::new(BTreeSet::new()) };
}

/// Marks a child as one that this process has started itself, until this is dropped.
pub struct Started(pub Pid);

impl Started {
    pub fn new(child: Pid) -> Self {
        STARTED.with_borrow_mut(|started| started.insert(child.as_raw_pid()));
        Self(child)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        STARTED.with_borrow_mut(|started| started.remove(&self.0.as_raw_pid()));
    }
}

impl Tree {
    /// Gives `look` the tree as of some moment after this call. The process must have a single-threaded runtime.
    pub async fn read<T>(look: impl FnOnce(&Self) -> T) -> T {
        let asked = Instant::now();
        sleep(SCAN_INTERVAL).await;
        let tree = LAST_SCAN.with_borrow_mut(|last| {
            last.take_if(|(at, _)| *at <= asked);
            last.get_or_insert_with(|| (Instant::now(), Rc::new(Self::scan()))).1.clone()
        });
        look(&tree)
    }

    pub fn scan() -> Self {
        let mut children = HashMap::<_, Vec<_>>::new();
        for (process, parent) in all_processes().filter_map(|process| Some((process, parent_of(process)?))) {
            children.entry(parent).or_default().push(process);
        }
        Self(children)
    }

    /// The children of this process that it did not start.
    pub fn orphans(&self) -> Vec<Pid> {
        let children = self.0.get(&getpid()).into_iter().flatten().copied();
        STARTED
            .with_borrow(|started| children.filter(|child| !started.contains(&child.as_raw_pid())).collect())
    }

    /// `processes`, and all their descendants.
    pub fn with_descendants(&self, mut processes: Vec<Pid>) -> Vec<Pid> {
        let mut next = 0;
        while let Some(process) = processes.get(next) {
            processes.extend(self.0.get(process).into_iter().flatten());
            next += 1;
        }
        processes
    }
}
