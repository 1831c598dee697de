// Reading the admin port with the key that this tab keeps.

const adminKey = {
  get: () => sessionStorage.getItem("corral-admin-key"),
  set: (key) => sessionStorage.setItem("corral-admin-key", key),
  forget: () => sessionStorage.removeItem("corral-admin-key"),
};

// The gateway's own refusal or failure. The message is its reason, if it gave one.
class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

// Resolves to a successful Response, or throws. `path` is relative to the page, as in "status".
async function api(path, { params = {}, signal, patienceMs = 5000 } = {}) {
  const address = new URL(path, location.origin + location.pathname);
  address.search = new URLSearchParams(params);
  // With this header, a 401 names no scheme for which the browser would open its own prompt.
  const headers = { "X-Requested-With": "fetch" };
  // A header's characters are bytes.
  if (adminKey.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(adminKey.get()))}`;
  const signals = [AbortSignal.timeout(patienceMs), ...(signal ? [signal] : [])];
  const reply = await fetch(address, { headers, signal: AbortSignal.any(signals) });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new ApiError(reply.status, body?.error?.message ?? body?.error ?? "");
}
