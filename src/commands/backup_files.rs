//! The files in a folder of backups: drafts, and series whose names have the time in them.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use tempfile::NamedTempFile;

const DRAFT_PREFIX: &str = ".backup-";
/// How many random characters follow it.
const DRAFT_CHARS: usize = 6;
/// What a time looks like in a name, with 0 for each digit.
const TIME_SHAPE: &str = "00000000T000000Z";

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// A draft is locked while its command runs, so this first deletes those of commands that were killed.
pub fn new_draft(folder: &Path) -> io::Result<NamedTempFile> {
    let is_random =
        |rest: &str| rest.len() == DRAFT_CHARS && rest.chars().all(|it| it.is_ascii_alphanumeric());
    for name in names_in(folder)?.iter().filter(|name| name.strip_prefix(DRAFT_PREFIX).is_some_and(is_random))
    {
        if File::options().write(true).open(folder.join(name)).is_ok_and(|file| file.try_lock().is_ok()) {
            fs::remove_file(folder.join(name)).ok();
        }
    }
    let draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).rand_bytes(DRAFT_CHARS).tempfile_in(folder)?;
    // Where files cannot be locked, no draft is deleted either.
    draft.as_file().try_lock().ok();
    Ok(draft)
}

/// The backups that `--keep` makes of one name: `all-20260131T031700Z.backup` for `all.backup`.
pub struct Series {
    folder: PathBuf,
    before_time: String,
    after_time: String,
}

impl Series {
    pub fn new(folder: &Path, file: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            before_time: format!("{}-", file.file_stem().unwrap_or_default().display()),
            after_time: file.extension().map(|it| format!(".{}", it.display())).unwrap_or_default(),
        }
    }

    pub fn next_file(&self) -> PathBuf {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        self.folder.join(format!("{}{time}{}", self.before_time, self.after_time))
    }

    /// Oldest first.
    pub fn files(&self) -> io::Result<Vec<PathBuf>> {
        let is_ours = |name: &String| {
            let time =
                name.strip_prefix(&self.before_time).and_then(|rest| rest.strip_suffix(&self.after_time));
            time.is_some_and(|time| time.replace(|it: char| it.is_ascii_digit(), "0") == TIME_SHAPE)
        };
        let mut files: Vec<_> =
            names_in(&self.folder)?.into_iter().filter(is_ours).map(|it| self.folder.join(it)).collect();
        files.sort();
        Ok(files)
    }
}
