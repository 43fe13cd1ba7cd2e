//! Small files that are replaced whole.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

/// Puts `path` into an error's message.
pub(super) fn at<E: Display>(path: &Path) -> impl Fn(E) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

pub(super) fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(at(path)),
    }
}

/// After a crash the file has its old content or its new one. It has the new one once this returns.
pub(super) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write().map_err(at(path))
}

/// Makes a file's name durable.
pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// `content` behind its checksum.
pub(super) fn seal(content: &[u8]) -> Vec<u8> {
    [&crc32fast::hash(content).to_be_bytes(), content].concat()
}

pub(super) fn unseal(sealed: &[u8]) -> Option<&[u8]> {
    let (checksum, content) = sealed.split_first_chunk()?;
    (crc32fast::hash(content).to_be_bytes() == *checksum).then_some(content)
}
