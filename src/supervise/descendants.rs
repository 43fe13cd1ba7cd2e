//! Finds processes in `/proc`, so that one which has left its process group is stopped too. Elsewhere than on Linux it
//! finds none.
//!
//! The watchdog is a *subreaper*: a descendant whose parent exits becomes its child, an *orphan*, and it waits for that.
//! To tell whose an orphan is, every process of a command carries a *mark*: the id of the command's first process. The mark is
//! kept in the limit on file locks, which Linux does not enforce, and which outlasts a new session, user or environment.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    rc::Rc,
    time::Duration,
};

use itertools::Itertools;
use rustix::{
    param::clock_ticks_per_second,
    process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid},
};
use tokio::{
    signal::unix,
    time::{Instant, sleep},
};

/// However many children are stopping, `/proc` is read at most this often.
const SCAN_INTERVAL: Duration = Duration::from_millis(5);
/// The longest that an orphan stays a zombie.
const REAP_INTERVAL: Duration = Duration::from_millis(500);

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

/// Gives this process's id as a mark to it, and to all that it starts.
#[cfg(target_os = "linux")]
pub fn mark_this_process() -> rustix::io::Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Locks);
    let mark = u64::from(std::process::id());
    // Under a hard limit that is too low, its orphans have no mark, and so end with the next command that does.
    let mark = limit.maximum.map_or(mark, |maximum| if mark <= maximum { mark } else { 0 });
    setrlimit(Resource::Locks, Rlimit { current: Some(mark), ..limit })
}

fn mark_of(process: Pid) -> Option<Pid> {
    let limits = fs::read_to_string(format!("/proc/{process}/limits")).ok()?;
    let (_, values) = limits.split_once("Max file locks")?;
    Pid::from_raw(values.split_whitespace().next()?.parse().ok()?)
}

/// Waits for this process's orphans as they exit. `exits` must be the stream of SIGCHLD.
pub async fn reap_orphans(mut exits: unix::Signal) {
    while exits.recv().await.is_some() {
        for orphan in Tree::read(Tree::orphans).await {
            waitpid(Some(orphan), WaitOptions::NOHANG).ok();
        }
        sleep(REAP_INTERVAL).await;
    }
}

/// The CPU time that each of the watchdog's `children` has used, with its descendants. That of an orphan counts until it exits.
pub fn cpu_millis(children: &BTreeMap<u32, Pid>) -> BTreeMap<u32, u64> {
    let tree = Tree::scan();
    let watchdog = children.values().find_map(|&child| parent_of(child));
    let started: HashSet<_> = children.values().collect();
    let orphans = watchdog.into_iter().flat_map(|it| tree.children_of(it)).filter(|it| !started.contains(it));
    let mut orphans = orphans.into_group_map_by(|&orphan| mark_of(orphan));
    // User and system time, its own and then that of the children that it has waited for.
    let ticks = |process| Some(stat(process)?.get(10..14)?.iter().sum::<i64>().unsigned_abs());
    let mut total = |child: Pid| {
        let roots = orphans.remove(&Some(child)).into_iter().flatten().chain([child]).collect();
        tree.with_descendants(roots).into_iter().filter_map(ticks).sum::<u64>()
    };
    children.iter().map(|(&shard, &child)| (shard, total(child) * 1000 / clock_ticks_per_second())).collect()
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

fn is_started(child: Pid) -> bool {
    STARTED.with_borrow(|started| started.contains(&child.as_raw_pid()))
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

    fn children_of(&self, process: Pid) -> impl Iterator<Item = Pid> {
        self.0.get(&process).into_iter().flatten().copied()
    }

    /// The children of this process that it did not start.
    fn orphans(&self) -> Vec<Pid> {
        self.children_of(getpid()).filter(|&child| !is_started(child)).collect()
    }

    /// The orphans that may have come from `command`: all but those with the mark of another that still runs.
    pub fn orphans_of(&self, command: Pid) -> Vec<Pid> {
        let is_anothers = |orphan| mark_of(orphan).is_some_and(|mark| mark != command && is_started(mark));
        self.orphans().into_iter().filter(|&orphan| !is_anothers(orphan)).collect()
    }

    /// `processes`, and all their descendants.
    pub fn with_descendants(&self, mut processes: Vec<Pid>) -> Vec<Pid> {
        let mut next = 0;
        while let Some(&process) = processes.get(next) {
            processes.extend(self.children_of(process));
            next += 1;
        }
        processes
    }
}
