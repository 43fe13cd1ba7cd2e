//! What of a directory tree has been synced, and what a power loss could leave of the rest.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
};

use rand::{RngExt, rngs::SmallRng};

const SECTOR_BYTES: usize = 512;

/// Each name's inode, and whether it is a directory.
type Names = BTreeMap<OsString, (u64, bool)>;

#[derive(Default)]
pub struct Platter {
    contents: HashMap<u64, Vec<u8>>,
    directories: HashMap<u64, Names>,
    /// Held open, so that no inode's number is used twice.
    pinned: HashMap<u64, File>,
}

fn names_in(directory: &Path) -> Names {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name(), (it.metadata().unwrap().ino(), it.path().is_dir()))).collect()
}

impl Platter {
    /// Syncing a file makes its content durable, and syncing a directory makes its names durable.
    pub fn sync(&mut self, path: &Path) {
        let inode = self.pin(path);
        if path.is_dir() {
            let names = names_in(path);
            names.keys().for_each(|name| _ = self.pin(&path.join(name)));
            self.directories.insert(inode, names);
        } else {
            self.contents.insert(inode, fs::read(path).unwrap());
        }
    }

    fn pin(&mut self, path: &Path) -> u64 {
        let file = File::open(path).unwrap();
        let inode = file.metadata().unwrap().ino();
        self.pinned.insert(inode, file);
        inode
    }

    /// Makes `image` what is left of the directory if nothing that was not synced survives.
    pub fn drop_unsynced(&self, directory: u64, image: &Path) {
        fs::create_dir_all(image).unwrap();
        for (name, &(inode, is_directory)) in self.directories.get(&directory).into_iter().flatten() {
            match is_directory {
                true => self.drop_unsynced(inode, &image.join(name)),
                false => fs::write(image.join(name), self.content(inode)).unwrap(),
            }
        }
    }

    /// Makes `image` what is left if every name survives, and each sector that was not synced may be new, old, or
    /// new with a bit flipped.
    pub fn tear_unsynced(&self, directory: &Path, image: &Path, rng: &mut SmallRng) {
        fs::create_dir_all(image).unwrap();
        for (name, (inode, is_directory)) in names_in(directory) {
            let [from, to] = [directory, image].map(|parent| parent.join(&name));
            if is_directory {
                self.tear_unsynced(&from, &to, rng);
                continue;
            }
            let mut torn = fs::read(from).unwrap();
            let mut synced = self.content(inode).to_vec();
            let length = if rng.random() { torn.len() } else { synced.len().min(torn.len()) };
            synced.resize(torn.len(), 0);
            for (sector, old) in torn.chunks_mut(SECTOR_BYTES).zip(synced.chunks(SECTOR_BYTES)) {
                if sector != old && rng.random() {
                    sector.copy_from_slice(old);
                } else if sector != old && rng.random_ratio(1, 8) {
                    // Only a byte that was being written: a disk that changes synced ones has broken its promise.
                    let written: Vec<_> = (0..sector.len()).filter(|&at| sector[at] != old[at]).collect();
                    sector[written[rng.random_range(0..written.len())]] ^= 1 << rng.random_range(0..8);
                }
            }
            fs::write(to, &torn[..length]).unwrap();
        }
    }

    fn content(&self, inode: u64) -> &[u8] {
        self.contents.get(&inode).map_or(&[], Vec::as_slice)
    }
}
