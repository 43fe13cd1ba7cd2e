//! A store's file of Redis users.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, ensure};
use shardwright_host::Reloadable;
use shardwright_redis::acl::{Users, parse_file};

pub struct UsersFile {
    path: PathBuf,
    pub users: Reloadable<Users>,
}

fn read(path: &Path) -> Result<Users> {
    let read = || {
        let users = parse_file(&fs::read_to_string(path)?).map_err(Error::msg)?;
        // A file is empty for a moment while some editors save it, and that should not disconnect everybody.
        ensure!(!users.is_empty(), "it has no user. Add a line such as `user app on >secret ~* +@all`");
        Ok(users)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

impl UsersFile {
    pub fn load(path: PathBuf) -> Result<Self> {
        Ok(Self { users: Reloadable::new(read(&path)?), path })
    }

    pub fn needs_passwords(&self) -> bool {
        self.users.get().values().all(|user| !(user.is_on && user.is_open))
    }

    pub fn reload(&self) -> Result<()> {
        let users = read(&self.path)?;
        if users != *self.users.get() {
            self.users.set(users);
            tracing::info!("reloaded the users");
        }
        Ok(())
    }
}
