//! Copies from an RDB file, and to one.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Seek, Write},
    path::{self, Path, PathBuf},
    pin::pin,
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::TryStreamExt;
use shardwright_redis::rdb::{CHECKSUM, COMMON_VERSION, Payload, Writer};
use tokio::{sync::mpsc, task::spawn_blocking};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{
    MARKER,
    apply::Applier,
    changes::{Batch, Databases, Loader},
    dumps::{Dump, Dumper},
    primaries::{Primaries, SCAN_COUNT},
    read::{DEADLINE_SLACK_MS, Reader},
    report::{Report, shown},
    server::{Server, retrying},
};

/// Gives `None` for what is meant as a URL.
pub fn path_of(end: &str) -> Option<PathBuf> {
    let is_file = end.to_ascii_lowercase().ends_with(".rdb") || Path::new(end).is_file();
    (is_file && !end.contains("://")).then(|| end.into())
}

#[derive(Clone)]
pub struct Snapshot {
    pub path: PathBuf,
    pub databases: Databases,
    pub pattern: Option<String>,
}

impl Snapshot {
    fn read(&self, send: &mut dyn FnMut(Batch) -> io::Result<()>) -> Result<()> {
        let loader = Loader {
            databases: self.databases,
            pattern: self.pattern.as_deref(),
            send,
            batch: Batch::default(),
        };
        let read =
            File::open(&self.path).map_err(Into::into).and_then(|file| loader.load(BufReader::new(file)));
        let is_cut = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof)
        };
        read.map_err(|error| {
            if is_cut(&error) {
                anyhow!("it ends too soon, so it was cut short or is no RDB file")
            } else {
                error
            }
        })
        .with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Reads it to its end, so that a damaged file changes nothing.
    pub fn count_keys(&self) -> Result<u64> {
        let mut keys = 0;
        self.read(&mut |batch| {
            keys += batch.keys as u64;
            Ok(())
        })?;
        Ok(keys)
    }

    pub async fn load(self, keys: u64, applier: &mut Applier<'_>, report: &Report) -> Result<()> {
        let ((sender, mut batches), bar) = (mpsc::channel(2), report.bar("loading", keys));
        let reading = spawn_blocking(move || {
            self.read(&mut |batch| sender.blocking_send(batch).map_err(io::Error::other))
        });
        while let Some(batch) = batches.recv().await {
            applier.apply(&batch).await?;
            bar.inc(batch.keys as u64);
        }
        report.end_bar();
        reading.await?
    }
}

/// Calls `visit` with each key of the source, some perhaps twice.
async fn each_dump(
    (source, pattern): (&Server, Option<&str>),
    (report, doing): (&Report, &'static str),
    mut visit: impl FnMut(u64, &[u8], Dump) -> Result<()>,
) -> Result<()> {
    let mut databases: Vec<_> = Primaries::find(source).await?.databases().await?.into_keys().collect();
    databases.retain(|&it| source.chosen_database.is_none_or(|chosen| chosen == it));
    for database in databases {
        let dumper = Dumper::new(Reader::new(source.in_database(database).await?).await);
        let primaries = Primaries::find(&dumper.reader.server).await?;
        let bar = report.bar(doing, primaries.key_count().await?);
        let mut pages = pin!(primaries.scan(pattern).try_chunks(SCAN_COUNT));
        while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
            let (chunks, large) = retrying(async || dumper.by_size(&page).await).await?;
            for keys in chunks.into_iter().chain(large.into_iter().map(|key| vec![key])) {
                for (key, dump) in keys.iter().zip(retrying(async || dumper.dump(&keys).await).await?) {
                    ensure!(
                        key != MARKER.as_bytes(),
                        "a copy into the source is unfinished, so it may lack keys"
                    );
                    let dump = dump.with_context(|| format!("cannot DUMP key \"{}\"", shown(key)))?;
                    dump.map(|dump| visit(database as u64, key, dump)).transpose()?;
                }
            }
            bar.inc(page.len() as u64);
        }
        report.end_bar();
    }
    Ok(())
}

/// Writes the file, and then reads the source again to see that it has not changed.
pub async fn save(source: &Server, pattern: Option<&str>, path: &Path, report: &Report) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    let folder = path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    let mut file = tempfile::NamedTempFile::new_in(&folder).with_context(cannot_write)?;
    let (primaries, mut writer, mut version) = (Primaries::find(source).await?, Writer::default(), None);
    writer.bytes.extend(Writer::header(COMMON_VERSION).bytes());
    if pattern.is_none() {
        source.function_libraries().await?.values().for_each(|code| writer.library(code));
    }
    // A server cannot load a file that has a key twice. By a hash of each key: its value's fingerprint, and its deadline.
    let mut saved = HashMap::new();
    let save = |database, key: &[u8], dump: Dump| {
        let deadline = dump.deadline.map_or(0, |it| it.max(1) as u64);
        if saved
            .insert(xxh3_128_with_seed(key, database).to_le_bytes(), (dump.fingerprint(), deadline))
            .is_none()
        {
            let payload = Payload::open(&dump.payload)
                .context("the source's DUMP is in a format that this release does not know")?;
            version = version.max(Some(payload.version));
            // As with a target that names no database.
            writer.key(if source.chosen_database.is_some() { 0 } else { database }, key, deadline, payload);
            report.copied(1, dump.payload.len() as u64);
        }
        if writer.bytes.len() > 1 << 20 {
            file.write_all(&std::mem::take(&mut writer.bytes)).with_context(cannot_write)?;
        }
        Ok(())
    };
    each_dump((source, pattern), (report, "copying"), save).await?;
    writer.end();
    seal(file.as_file_mut(), &writer.bytes, version.unwrap_or(COMMON_VERSION)).with_context(cannot_write)?;

    const SEEN: u64 = u64::MAX;
    let slack = if Reader::new(source.clone()).await.has_exact_deadlines { 0 } else { DEADLINE_SLACK_MS };
    let changed =
        "the source changed meanwhile. Stop its writers, or save it at one moment with `valkey-cli --rdb`";
    let compare = |database, key: &[u8], dump: Dump| {
        let known = saved.get_mut(&xxh3_128_with_seed(key, database).to_le_bytes()).filter(|it| {
            it.0 == dump.fingerprint()
                && (it.1 == SEEN || it.1.abs_diff(dump.deadline.unwrap_or(0) as u64) <= slack)
        });
        if std::mem::replace(&mut known.context(changed)?.1, SEEN) != SEEN {
            report.compared(1);
        }
        Ok(())
    };
    each_dump((source, pattern), (report, "comparing"), compare).await?;
    let now = UNIX_EPOCH.elapsed()?.as_millis() as u64;
    ensure!(saved.values().all(|&(_, deadline)| deadline == SEEN || (1..=now).contains(&deadline)), changed);
    primaries.check_unchanged().await?;
    file.persist(path).with_context(cannot_write)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// The header's version is known only now, and the checksum covers it.
fn seal(file: &mut File, rest: &[u8], version: u16) -> io::Result<()> {
    file.write_all(rest)?;
    file.rewind()?;
    file.write_all(Writer::header(version).as_bytes())?;
    file.rewind()?;
    let (mut checksum, mut reader) = (CHECKSUM.digest(), BufReader::new(&*file));
    while let bytes @ [_, ..] = reader.fill_buf()? {
        checksum.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    file.write_all(&checksum.finalize().to_le_bytes())?;
    file.sync_all()
}
