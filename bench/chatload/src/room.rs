//! Fills a room, and then takes the median time of each kind of request.

use crate::{ROOM, Server};
use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};
use std::time::Instant;

const FILLERS: usize = 128;
const SAMPLES: usize = 200;

/// Twelve words out of 50,000, of which a few are very common, as in a language.
fn sentence(number: usize) -> String {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let words = (0..12).map(|_| format!(" w{}", 50_000f64.powf(random.f64()) as u32));
    format!("n{number}{}", String::from_iter(words))
}

/// Microseconds.
async fn median(mut request: impl AsyncFnMut(usize) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for sample in 0..SAMPLES {
        let start = Instant::now();
        request(sample).await?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[SAMPLES / 2].as_secs_f64() * 1e6)
}

pub async fn run(server: &Server) -> Result<Value> {
    let (count, start) = (server.options.messages, Instant::now());
    stream::iter(0..count)
        .map(|number| server.post(sentence(number)))
        .buffer_unordered(FILLERS)
        .try_for_each(async |_| Ok(()))
        .await?;
    let posts_per_s = count as f64 / start.elapsed().as_secs_f64();
    let get = async |path: String, field: &str, expected: usize| {
        let answer = server.call(Method::GET, &format!("{ROOM}/{path}"), String::new()).await?;
        ensure!(answer[field].as_array().map(Vec::len) == Some(expected), "{path} did not give {expected} {field}");
        Ok(())
    };
    let mut ids = Vec::new();
    let post =
        median(async |sample| server.post(sentence(count + sample)).await.map(|it| ids.push(it["id"].clone()))).await?;
    let after = &ids[SAMPLES - 11];
    Ok(json!({
        "posts_per_s": posts_per_s,
        "post_us": post,
        "poll_10_us": median(async |_| get(format!("poll?after={after}"), "events", 10).await).await?,
        // Nothing else takes ids meanwhile, so these lie all over the history.
        "history_50_us": median(async |sample| {
            let before = ids[0].as_u64().unwrap_or_default() as usize - sample * (count - 50) / SAMPLES;
            get(format!("messages?limit=50&before={before}"), "items", 50).await
        }).await?,
        "search_rare_us": median(async |sample| get(format!("messages?q=n{}", sample * count / SAMPLES), "items", 1).await).await?,
        "search_common_us": median(async |_| get("messages?limit=50&q=w1+w2".into(), "items", 50).await).await?,
    }))
}
