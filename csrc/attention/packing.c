#include "attention/packing.h"

#include "attention/panel.h"
#include "runtime/os.h"

enum { NOT_BEGUN, BEGUN, DONE };

/* True for the one worker that must do a step. The others return once it has. */
static bool claim(atomic_int *step) {
    if (*step == NOT_BEGUN && atomic_compare_exchange_strong(step, &(int){NOT_BEGUN}, BEGUN))
        return true;
    while (*step != DONE)
        os_yield();
    return false;
}

range pages_of(const sequence_plan *plan, range keys) {
    size_t chain = plan->path->packer->chain_pages;
    size_t first = keys.first / PAGE_TOKENS / chain * chain;
    return (range){first, keys.first < keys.end ? ceil_div(keys.end, PAGE_TOKENS) : first};
}

/* A worker holds the kept keys' pages, and right after them the window's. */
static size_t place_in_worker_store(const sequence_plan *plan, size_t page) {
    size_t kept = ceil_div(plan->kept_keys, PAGE_TOKENS);
    return page < kept ? page
                       : page + kept - max_size(pages_of(plan, plan->window_keys).first, kept);
}

size_t pages_of_head(const sequence_plan *plan) {
    size_t kept = ceil_div(plan->kept_keys, PAGE_TOKENS);
    return place_in_worker_store(plan, max_size(pages_of(plan, plan->window_keys).end, kept));
}

page_store allocate_store(const sequence_plan *plan, size_t pages, arena *a) {
    page_store store = {0};
    store.surveyed = arena_take(a, pages, sizeof(atomic_int));
    store.packed = arena_take(a, pages, sizeof(atomic_int));
    store.pages = arena_take(a, pages, plan->page_bytes);
    return store;
}

void empty_store(page_store *store, size_t first_page, size_t pages) {
    store->held = (range){first_page, first_page + pages};
    for (size_t i = 0; i < pages; i++) {
        atomic_init(&store->surveyed[i], NOT_BEGUN);
        atomic_init(&store->packed[i], NOT_BEGUN);
    }
}

static bool holds(const page_store *store, size_t page) {
    return store->held.first <= page && page < store->held.end;
}

/* Finds a page's store and its slot there, and has the worker's own store make room if it must. */
static const page_store *find_slot(const panel *p, size_t page, size_t *slot) {
    if (holds(&p->shared_pages, page)) {
        *slot = page - p->shared_pages.held.first;
        return &p->shared_pages;
    }
    worker_pages *worker = p->worker_pages;
    size_t place = place_in_worker_store(p->plan, page), room = p->plan->pages_of_a_worker;
    if (worker->plan != p->plan || worker->kv_head != p->kv_head || !holds(&worker->store, place)) {
        worker->plan = p->plan;
        worker->kv_head = p->kv_head;
        worker->store = allocate_store(p->plan, room, &(arena){worker->memory, 0});
        empty_store(&worker->store, place / room * room, room);
    }
    *slot = place - worker->store.held.first;
    return &worker->store;
}

void survey_page(const panel *p, size_t page) {
    const sequence_plan *plan = p->plan;
    const page_packer *packer = plan->path->packer;
    size_t start = page / packer->chain_pages * packer->chain_pages, slot;
    range chain = {
        max_size(start, plan->window_keys.first / PAGE_TOKENS),
        min_size(start + packer->chain_pages, ceil_div(plan->window_keys.end, PAGE_TOKENS))};
    const page_store *store = find_slot(p, chain.first, &slot);
    if (claim(&store->surveyed[slot])) {
        packer->survey(p, chain, store->pages + slot * plan->page_bytes);
        store->surveyed[slot] = DONE;
    }
}

char *packed_page(const panel *p, size_t page) {
    const page_packer *packer = p->plan->path->packer;
    size_t slot;
    const page_store *store = find_slot(p, page, &slot);
    char *memory = store->pages + slot * p->plan->page_bytes;
    if (claim(&store->packed[slot])) {
        if (packer->survey)
            survey_page(p, page);
        packer->pack(p, page, memory);
        store->packed[slot] = DONE;
    }
    return memory;
}

bool page_stays(const panel *p, size_t page) {
    return p->plan->whole_heads || holds(&p->shared_pages, page);
}
