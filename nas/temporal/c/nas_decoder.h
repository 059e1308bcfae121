/* Locates the capsule from the network's outputs and decides which frames to take and send.
 * C99, integers only, no heap, no global state. Written by `nas export`.
 *
 *     nas_decoder decoder;
 *     nas_decoder_init(&decoder);
 *     for (;;) {                                   once a frame period
 *         if (nas_decoder_wants_frame(&decoder)) take a frame;
 *         if (nas_decoder_wants_logits(&decoder)) run the network on it;
 *         nas_decision decision = nas_decoder_step(&decoder, organ_logits, anomaly_logits);
 *         if (decision.send) send the frame;
 *     }
 */
#ifndef NAS_DECODER_H
#define NAS_DECODER_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

$settings

typedef enum {
    NAS_STATE_BEFORE, /* only the frames that the network runs on are taken */
    NAS_STATE_INSIDE, /* the small intestine is likely enough: every frame is taken and sent */
    NAS_STATE_AFTER,  /* as before it */
    NAS_STATE_ALERT   /* after an alarm: as inside, and the camera may take extra frames between steps */
} nas_state;

typedef struct {
    uint32_t belief[NAS_DECODER_ORGANS]; /* out of NAS_BELIEF_ONE */
    uint32_t seen, expected;             /* changes of answer: this study's, and the fitted studies' */
    uint32_t age;                        /* runs of the network since its answer changed */
    uint32_t wait;                       /* steps until the network runs again */
    uint32_t alert;                      /* steps of alert left */
    int8_t previous;                     /* the network's last answer; -1 at the start */
    uint8_t organ;
    uint8_t zone;
} nas_decoder;

typedef struct {
    nas_state state;
    uint8_t organ; /* an index into the network's organ classes */
    bool alarm;
    bool send;
} nas_decision;

/* Start a study. */
void nas_decoder_init(nas_decoder *decoder);

/* Whether the next step needs a frame from the camera, and whether the network must run on it. */
bool nas_decoder_wants_frame(const nas_decoder *decoder);
bool nas_decoder_wants_logits(const nas_decoder *decoder);

/* Advance one frame period. The logits are the network's int8 outputs as they are, and are read only when
 * nas_decoder_wants_logits() was true. anomaly_logits may be NULL. */
nas_decision nas_decoder_step(nas_decoder *decoder, const int8_t *organ_logits, const int8_t *anomaly_logits);

#ifdef __cplusplus
}
#endif

#endif
