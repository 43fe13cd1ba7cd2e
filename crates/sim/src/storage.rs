//! Object storage that is slow, fails, and carries out some requests long after it has said that they failed.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, memory::InMemory,
    path::Path,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::world::World;

/// Clones are the same storage.
#[derive(Clone)]
pub struct Storage {
    world: World,
    objects: Arc<InMemory>,
    /// The chance that a request fails.
    failures: Arc<Mutex<f64>>,
    is_away: Arc<AtomicBool>,
}

fn failure() -> Error {
    Error::Generic { store: "simulated", source: "the request failed".into() }
}

impl Storage {
    pub fn new(world: &World) -> Self {
        Self {
            world: world.clone(),
            objects: Arc::default(),
            failures: Arc::default(),
            is_away: Arc::default(),
        }
    }

    pub fn set_failures(&self, chance: f64) {
        *self.failures.lock() = chance;
    }

    pub fn set_away(&self, is_away: bool) {
        self.is_away.store(is_away, Relaxed);
    }

    /// Each object's name and size.
    pub async fn objects(&self) -> Vec<(String, u64)> {
        self.objects.list(None).map_ok(|it| (it.location.to_string(), it.size)).try_collect().await.unwrap()
    }

    /// Spoils every object that has `part` in its name.
    pub async fn damage(&self, part: &str) {
        for (name, _) in self.objects().await.into_iter().filter(|(name, _)| name.contains(part)) {
            self.objects.put(&Path::from(name), "damaged".into()).await.unwrap();
        }
    }

    /// A request that fails may still take effect, up to some seconds later.
    async fn request<T: Send + 'static>(
        &self,
        effect: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        sleep(Duration::from_millis(self.world.pick(1..40))).await;
        if self.is_away.load(Relaxed) {
            return Err(failure());
        }
        if !self.world.chance(*self.failures.lock()) {
            return effect.await;
        }
        if self.world.chance(0.5) {
            let delay = sleep(Duration::from_millis(self.world.pick(0..3000)));
            tokio::spawn(async { (delay.await, effect.await) });
        }
        Err(failure())
    }
}

#[async_trait]
impl ObjectStore for Storage {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (objects, path) = (self.objects.clone(), path.clone());
        self.request(async move { objects.put_opts(&path, payload, options).await }).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(async { Ok(()) }).await?;
        self.objects.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let storage = self.clone();
        let delete = move |path: Path| {
            let (storage, objects) = (storage.clone(), storage.objects.clone());
            async move { storage.request(async move { objects.delete(&path).await.map(|()| path) }).await }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (storage, prefix) = (self.clone(), prefix.cloned());
        let listing = async move {
            storage.request(async { Ok(()) }).await.map(|()| storage.objects.list(prefix.as_ref()))
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.objects.list_with_delimiter(prefix).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.objects.put_multipart_opts(path, options).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.objects.copy_opts(from, to, options).await
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("simulated storage")
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
