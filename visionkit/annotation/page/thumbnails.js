// Thumbnail loading and caching. Concurrency is limited, so that connections remain available for saves.

import { ClientError, fetchWithRetry } from "./api.js";

const MAX_CONCURRENT_JOBS = 3;
const MAX_CACHE_CHARACTERS = 6e7;
const cache = new Map();
const pendingJobs = [];
let activeJobCount = 0;
let cacheCharacterCount = 0;

// Resolves to `{isLoaded}`, or to `{error}` if the server cannot read the file. Nothing is fetched for a detached element.
export function loadThumbnail(image, id, size, { isPriority = false } = {}) {
  const key = (image.dataset.key = `${id}?size=${size}`);
  return new Promise((resolve) => {
    const runJob = async () => {
      await null; // yield, so that the caller can attach `image` to the document
      if (!image.isConnected || image.dataset.key !== key) return resolve({});
      try {
        const url = cache.get(key) ?? addToCache(key, await fetchWithRetry(`images/${key}`));
        if (image.dataset.key !== key) return resolve({});
        image.src = url;
        await image.decode();
        resolve({ isLoaded: true });
      } catch (error) {
        resolve(error instanceof ClientError ? { error: error.message } : {});
      }
    };
    pendingJobs[isPriority ? "unshift" : "push"](runJob);
    startJobs();
  });
}

function startJobs() {
  while (activeJobCount < MAX_CONCURRENT_JOBS && pendingJobs.length) {
    activeJobCount += 1;
    pendingJobs.shift()().finally(() => {
      activeJobCount -= 1;
      startJobs();
    });
  }
}

function addToCache(key, url) {
  cache.set(key, url);
  cacheCharacterCount += url.length;
  for (const [oldestKey, oldestUrl] of cache) {
    if (cacheCharacterCount <= MAX_CACHE_CHARACTERS) break;
    cache.delete(oldestKey);
    cacheCharacterCount -= oldestUrl.length;
  }
  return url;
}
