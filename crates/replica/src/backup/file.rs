//! A backup file: a line that names its format, and then frames. Each frame is a 32-bit length, a `BackupPart`, and
//! the CRC-32 of all the parts so far, so a frame that is missing or out of place shows too. An empty frame ends it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use crc32fast::Hasher;
use shardwright_host::net::MAX_FRAME_BYTES;
use shardwright_rows::{Row, decode};

use crate::{
    chunks::checked_rows,
    error::Fault,
    level::Level,
    pb::{self, backup_part::Kind},
};

const TITLE: &str = "Shardwright backup, format ";

/// From format 3 the checksums cover the format too, so that no changed bit makes it another.
fn first_checksum(format: Level) -> Hasher {
    Hasher::new_with_initial(if format >= Level::THREE { format.number() } else { 0 })
}

pub struct BackupWriter<W> {
    out: W,
    checksum: Hasher,
}

impl<W: Write> BackupWriter<W> {
    /// `format` is the highest among the exports that will be added.
    pub fn new(mut out: W, format: Level) -> io::Result<Self> {
        writeln!(out, "{TITLE}{format}")?;
        Ok(Self { out, checksum: first_checksum(format) })
    }

    /// Takes the next part of an [`Export`](super::Export).
    pub fn add(&mut self, part: &[u8]) -> io::Result<()> {
        self.checksum.update(part);
        let length = (part.len() as u32).to_be_bytes();
        let checksum = self.checksum.clone().finalize().to_be_bytes();
        [&length, part, &checksum].into_iter().try_for_each(|bytes| self.out.write_all(bytes))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.add(&[])?;
        self.out.flush()
    }
}

/// A file that has been read to its end, and found whole.
pub struct Backup {
    path: PathBuf,
    clusters: Vec<pb::Identity>,
}

impl Backup {
    pub fn open(path: &Path) -> Result<Self, Fault> {
        let mut backup = Self { path: path.to_owned(), clusters: Vec::new() };
        backup.clusters = backup.read(|_, _| Ok(()))?;
        Ok(backup)
    }

    /// What each cluster in it was for.
    pub fn purposes(&self) -> impl Iterator<Item = &str> {
        self.clusters.iter().map(|identity| identity.purpose.as_str())
    }

    /// Passes the rows of the cluster that had `purpose` to `add`, and gives that cluster's identity.
    pub(super) fn extract(
        &self,
        purpose: &str,
        mut add: impl FnMut(Vec<Row>) -> io::Result<()>,
    ) -> Result<pb::Identity, Fault> {
        let clusters =
            self.read(|identity, rows| if identity.purpose == purpose { Ok(add(rows)?) } else { Ok(()) })?;
        let missing = || Fault::Mismatch(format!("{} does not hold the {purpose}", self.path.display()));
        clusters.into_iter().find(|identity| identity.purpose == purpose).ok_or_else(missing)
    }

    fn read(
        &self,
        visit: impl FnMut(&pb::Identity, Vec<Row>) -> Result<(), Fault>,
    ) -> Result<Vec<pb::Identity>, Fault> {
        let place = self.path.display().to_string();
        let file = File::open(&self.path)
            .map_err(|error| Fault::Mismatch(format!("cannot read {place}: {error}")))?;
        parse(&place, BufReader::new(file), visit)
    }

    /// Checks a backup that is in memory, and gives the number of clusters in it.
    pub fn check(bytes: &[u8]) -> Result<usize, Fault> {
        Ok(parse("the backup", bytes, |_, _| Ok(()))?.len())
    }
}

fn parse(
    place: &str,
    mut input: impl BufRead,
    mut visit: impl FnMut(&pb::Identity, Vec<Row>) -> Result<(), Fault>,
) -> Result<Vec<pb::Identity>, Fault> {
    let mut title = String::new();
    let format = input
        .by_ref()
        .take(64)
        .read_line(&mut title)
        .ok()
        .and_then(|_| title.strip_prefix(TITLE)?.strip_suffix('\n')?.parse().ok());
    let mut checksum = match format {
        Some(found) if Level::new(found) > Level::LATEST => {
            return Err(Fault::NewerFormat { place: place.to_owned(), found: Level::new(found) });
        }
        Some(found @ 1..) => first_checksum(Level::new(found)),
        _ => return Err(Fault::Mismatch(format!("{place} is not a file that `shardwright backup` wrote"))),
    };
    let damaged = |cause: &dyn ToString| {
        Fault::Mismatch(format!("{place} is damaged: {}. Use another backup", cause.to_string()))
    };
    let mut whole = Vec::new();
    let mut open = None;
    while let Some(part) = next_part(&mut input, &mut checksum).map_err(|cause| damaged(&cause))? {
        match (part.kind, &open) {
            (Some(Kind::Begin(mut identity)), None) => {
                // Release 0.2 put this note after the purpose if an older CLI asked for the backup.
                identity.purpose.truncate(identity.purpose.find(" (in format ").unwrap_or(usize::MAX));
                open = Some(identity);
            }
            (Some(Kind::Rows(part)), Some(identity)) => {
                visit(identity, checked_rows(part.rows).map_err(|cause| damaged(&cause))?)?
            }
            (Some(Kind::End(_)), Some(_)) => whole.extend(open.take()),
            _ => return Err(damaged(&"its parts are out of order")),
        }
    }
    match (open, input.fill_buf()?) {
        (None, []) => Ok(whole),
        (Some(identity), _) => Err(damaged(&format!("the {} is cut short", identity.purpose))),
        _ => Err(damaged(&"something follows its end")),
    }
}

fn next_part(input: &mut impl Read, checksum: &mut Hasher) -> io::Result<Option<pb::BackupPart>> {
    fn number(input: &mut impl Read) -> io::Result<u32> {
        let mut bytes = [0; 4];
        input.read_exact(&mut bytes).map_err(|_| io::Error::other("it is cut short"))?;
        Ok(u32::from_be_bytes(bytes))
    }
    let length = number(input)?;
    let mut part = Vec::new();
    if length as usize > MAX_FRAME_BYTES {
        return Err(io::Error::other("a length is wrong"));
    }
    input.take(length.into()).read_to_end(&mut part)?;
    checksum.update(&part);
    if number(input)? != checksum.clone().finalize() {
        return Err(io::Error::other("a checksum is wrong"));
    }
    (length > 0).then(|| decode(part.into())).transpose()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{backup::Export, disk::MemoryRows};

    #[test]
    fn any_changed_bit_and_any_other_length_is_refused() {
        let mut rows = MemoryRows::default();
        let mut file = Vec::new();
        rows.apply(&shardwright_rows::Changes {
            rows: [("key".into(), Some("value".into()))].into(),
            ..Default::default()
        });
        let mut writer = BackupWriter::new(&mut file, Level::ONE).unwrap();
        for _ in 0..2 {
            Export::new(pb::Identity::default(), Arc::new(rows.clone()), Level::ONE)
                .for_each(|part| writer.add(&part.unwrap()).unwrap());
        }
        writer.finish().unwrap();
        assert_eq!(Backup::check(&file).unwrap(), 2);
        assert!(Backup::check(&[&file[..], b"\0"].concat()).is_err());
        for (place, bit) in (0..file.len()).flat_map(|place| (0..8).map(move |bit| (place, bit))) {
            let mut changed = file.clone();
            changed[place] ^= 1 << bit;
            assert!(
                Backup::check(&changed).is_err() && Backup::check(&file[..place]).is_err(),
                "at byte {place}"
            );
        }
    }
}
