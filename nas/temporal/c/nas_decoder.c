/* An integer forward filter over organs that knows a network's errors last. Written by `nas export`.
 * It makes the same decisions, on every frame, as the Python decoder that gave the reported figures. */
#include "nas_decoder.h"

#include <stddef.h>

#define ORGANS NAS_DECODER_ORGANS
$constants

$tables

/* Where answers change less often than in the fitted studies, errors last longer too. */
static uint32_t study_pace(const nas_decoder *decoder)
{
    if (decoder->seen >= decoder->expected) return SHARE_ONE;
    const uint32_t pace = decoder->seen / (decoder->expected >> 8);
    return pace > MIN_PACE ? pace : MIN_PACE;
}

/* P(this organ, this answer | the frames so far), out of 2^60. */
static uint64_t joint(const nas_decoder *decoder, int organ, int said, uint32_t pace, uint32_t fade)
{
    if (decoder->previous < 0) return (uint64_t)start[organ] * answer[said][organ];
    /* Stays vary a hundredfold, so time alone is no evidence against the organ that the network sees. */
    const uint64_t stayed = (uint64_t)decoder->belief[organ] * (organ == said ? NAS_BELIEF_ONE : move[organ][organ]);
    uint64_t arrived = 0;
    for (int source = 0; source < ORGANS; source++) {
        if (source != organ) arrived += (uint64_t)decoder->belief[source] * move[source][organ];
    }
    const uint32_t *rates = change[decoder->previous][said];
    const uint64_t rate = (uint64_t)rates[organ] * fade + (uint64_t)rates[decoder->previous] * (FADE_ONE - fade);
    uint64_t lasting = (rate * pace) >> 24;
    if (said == decoder->previous) lasting = NAS_BELIEF_ONE - lasting;
    const uint64_t fresh = ((uint64_t)REDRAW * answer[said][organ] + (SHARE_ONE - REDRAW) * lasting) >> 8;
    return (stayed >> 30) * lasting + (arrived >> 30) * fresh;
}

static void filter(nas_decoder *decoder, const int8_t *logits)
{
    int said = 0;
    for (int organ = 1; organ < ORGANS; organ++) {
        if (logits[organ] > logits[said]) said = organ;
    }

    const uint32_t pace = study_pace(decoder);
    /* An error that has lasted long is likely to last longer, so an old answer says less with each frame. */
    const uint32_t fade = FADE_FRAMES * FADE_ONE / (FADE_FRAMES + decoder->age);
    uint64_t mass[ORGANS], total = 0;
    for (int organ = 0; organ < ORGANS; organ++) {
        const int behind = logits[said] - logits[organ];
        mass[organ] = (joint(decoder, organ, said, pace, fade) >> 16) * doubt[behind >> DOUBT_STEP_BITS];
        total += mass[organ];
    }

    const uint64_t unit = (total >> 30) + 1;
    int best = 0;
    for (int organ = 0; organ < ORGANS; organ++) {
        decoder->belief[organ] = (uint32_t)(mass[organ] / unit) + 1; /* never zero, so a wrong step can be taken back */
        if (mass[organ] > mass[best]) best = organ;
    }
    decoder->organ = (uint8_t)best;

    decoder->expected += CHANGE_RATE;
    if (decoder->previous >= 0 && said != decoder->previous) decoder->seen += CHANGE;
    if (decoder->seen >= MAX_CHANGES || decoder->expected >= MAX_CHANGES) {
        decoder->seen >>= 1;
        decoder->expected >>= 1;
    }
    if (said != decoder->previous) decoder->age = 0;
    else if (decoder->age < MAX_AGE) decoder->age++;
    decoder->previous = (int8_t)said;
}

static nas_state zone(const nas_decoder *decoder)
{
#if NAS_SEND_THRESHOLD > 0
    if (decoder->belief[NAS_SMALL_INTESTINE] < NAS_SEND_THRESHOLD) {
        return decoder->organ > NAS_SMALL_INTESTINE ? NAS_STATE_AFTER : NAS_STATE_BEFORE;
    }
#else
    (void)decoder;
#endif
    return NAS_STATE_INSIDE;
}

void nas_decoder_init(nas_decoder *decoder)
{
    *decoder = (nas_decoder){.seen = PRIOR_CHANGES, .expected = PRIOR_CHANGES, .previous = -1};
}

bool nas_decoder_wants_logits(const nas_decoder *decoder)
{
    return decoder->wait == 0;
}

bool nas_decoder_wants_frame(const nas_decoder *decoder)
{
    return decoder->wait == 0 || decoder->alert > 0 || decoder->zone == NAS_STATE_INSIDE;
}

nas_decision nas_decoder_step(nas_decoder *decoder, const int8_t *organ_logits, const int8_t *anomaly_logits)
{
    const bool classified = nas_decoder_wants_logits(decoder);
    nas_decision decision = {.alarm = false};
    if (classified) {
        filter(decoder, organ_logits);
        decoder->zone = (uint8_t)zone(decoder);
        decoder->wait = NAS_DECODER_STRIDE;
        decision.alarm = anomaly_logits != NULL && anomaly_logits[1] - anomaly_logits[0] >= NAS_ALARM_THRESHOLD;
    }
    decoder->wait--;

    decision.organ = decoder->organ;
    decision.state = decoder->alert > 0 ? NAS_STATE_ALERT : (nas_state)decoder->zone;
    if (decoder->alert > 0) decoder->alert--;
    if (decision.alarm) decoder->alert = NAS_ALERT_FRAMES;

    switch (decision.state) {
    case NAS_STATE_BEFORE: decision.send = classified && NAS_SEND_BEFORE; break;
    case NAS_STATE_AFTER: decision.send = classified && NAS_SEND_AFTER; break;
    default: decision.send = true;
    }
    if (decision.alarm && NAS_SEND_ALARMS) decision.send = true;
    return decision;
}
